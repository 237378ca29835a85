"""Tiny random models and a tokenizer, made without a network."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PAD, EOS, END_OF_TURN = 0, 1, 2
CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789 +-=?.,:#\n"
VOCABULARY = ["<pad>", "<eos>", "<end>", "<unk>", *CHARACTERS, "ab"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking is false %}#{% endif %}{% endif %}"
)

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
_FAMILIES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen2": _SIZES,
    "qwen3": _SIZES | {"head_dim": 16},
    "gemma2": _SIZES
    | {
        "sliding_window": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "qwen3_5_text": _SIZES
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    # Each of these has something that the ones above lack.
    "granite": _SIZES | {"logits_scaling": 3.0},
    "qwen3_moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "mamba": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "state_size": 4,
        "tie_word_embeddings": False,
    },  # no attention
    "openai-gpt": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},  # no cache
}
FAMILIES = list(_FAMILIES)
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Other routers, which only the tests of experts take.
_FAMILIES |= {
    "mixtral": _SIZES | {"num_local_experts": 4},
    "glm4_moe": _SIZES
    | _EXPERTS
    | {"n_routed_experts": 4, "routed_scaling_factor": 2.5, "num_hidden_layers": 3},
    "qwen3_5_moe_text": {k: v for k, v in _FAMILIES["qwen3_5_text"].items() if k != "intermediate_size"}
    | _EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
}
_FAMILIES |= {
    "phimoe": _SIZES | {"num_local_experts": 4},  # its router is a kind of nn.Linear
    # Outside training it divides the weights of later layers, in place.
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 2},
}
PACKED = ["llama", "qwen2", "qwen3", "gemma2", "gpt2", "granite", "qwen3_moe"]

_HOME = tempfile.TemporaryDirectory()


def tokenizer():
    """One token for each character, and one for "ab"."""
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    core = Tokenizer(models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([]), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template=CHAT_TEMPLATE,
    )


def save(path, family="llama", seed=0, spread=0.15):
    """Writes a model and its tokenizer. All weights are random, so that a mistake anywhere shows."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(VOCABULARY),
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=EOS,
        **_FAMILIES[family],
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += spread * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


@functools.cache
def folder(family="llama", seed=0, spread=0.15):
    """A saved model that tests share, and so must not change."""
    return save(Path(_HOME.name) / f"{family}-{seed}-{spread}", family, seed, spread)


def plain(path):
    """The model as transformers runs it with no help: the reference for ours."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype="float32", attn_implementation="eager"
    )


@functools.cache
def adapter(family="llama", targets="all-linear"):
    """A saved peft adapter that changes the logits, with alpha unequal to its rank."""
    import peft

    torch.manual_seed(1)
    named = targets if isinstance(targets, str) else list(targets)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=named, init_lora_weights=False)
    path = tempfile.mkdtemp(dir=_HOME.name)
    peft.get_peft_model(plain(folder(family)), config).save_pretrained(path)
    return path


def with_adapter(family, path):
    """The model as peft runs it with no help."""
    import peft

    return peft.PeftModel.from_pretrained(plain(folder(family)), path, is_trainable=True).eval()
