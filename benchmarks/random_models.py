"""Models with random weights, which need no network."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "Qwen3-0.6B": dict(zip(_KEYS, (1024, 3072, 28, 16, 8), strict=True), head_dim=128, vocab_size=151_936),
    "Qwen3-1.7B": dict(zip(_KEYS, (2048, 6144, 28, 16, 8), strict=True), head_dim=128, vocab_size=151_936),
    "Qwen3-4B": dict(zip(_KEYS, (2560, 9728, 36, 32, 8), strict=True), head_dim=128, vocab_size=151_936),
    "tiny": dict(zip(_KEYS, (32, 64, 2, 4, 2), strict=True), head_dim=8, vocab_size=4096),
}

# Chat models that a CPU trains quickly. Each is its type, and how it differs from `_CHAT`.
_CHAT = dict(zip(_KEYS, (384, 1152, 8, 6, 2), strict=True), head_dim=64)
_TOY = dict(zip(_KEYS, (32, 64, 4, 4, 2), strict=True), head_dim=16)
_LINEAR = {"num_key_heads": 4, "num_value_heads": 4, "key_head_dim": 64, "value_head_dim": 64}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny": ("qwen3", _TOY | {"num_hidden_layers": 2}),
    "dense": ("qwen3", {}),  # 17 M parameters
    "deep": ("qwen3", {"num_hidden_layers": 16}),  # 31 M
    "moe": ("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192}),  # 35 M
    "hybrid": ("qwen3_5_text", {f"linear_{key}": value for key, value in _LINEAR.items()}),  # 18 M
    "vision": ("llama", {}),  # as in SmolVLM, with a tower that makes 64 tokens of a picture; 21 M
}
_TOWER = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
_SPECIAL = ["<|pad|>", "<|end|>", "<|start|>"]
_SPECIAL += ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}:{% set text %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>{% endset %}"
    "{% if message.role == 'assistant' %}{% generation %}{{ '\\n' + text }}{% endgeneration %}"
    "{% else %}{{ '\\n' + text }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant:\\n' }}{% endif %}"
)


def chat_tokenizer(texts: Iterable[str], toy: bool) -> Any:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, 1024 if toy else 8192, show_progress=False, special_tokens=[*_SPECIAL])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(core.to_str()),
        pad_token=_SPECIAL[0],
        eos_token=_SPECIAL[1],
        chat_template=_TEMPLATE,
    )


def save_chat(family: str, tokenizer: Any, folder: Path, toy: bool) -> str:
    """It seldom draws its end token, so nearly all responses run to their limit."""
    kind, own = FAMILIES[family]
    shared = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "tie_word_embeddings": True}
    sizes = _CHAT | own | (_TOY if toy else {}) | {"max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **shared)
    tokenizer.save_pretrained(folder)
    maker: Any = transformers.AutoModelForCausalLM
    if family == "vision":
        side, maker = 64 if toy else 256, transformers.AutoModelForImageTextToText
        tower = _TOWER | {"image_size": side, "patch_size": 16}
        config = transformers.Idefics3Config(
            text_config=config,
            vision_config=tower,
            image_token_id=3,
            pad_token_id=0,
            tie_word_embeddings=True,
        )
        edge = {"longest_edge": side}
        images = transformers.Idefics3ImageProcessorPil(
            size=edge, max_image_size=edge, do_image_splitting=False
        )
        transformers.Idefics3Processor(
            images, tokenizer, image_seq_len=(side // 32) ** 2, chat_template=_TEMPLATE
        ).save_pretrained(folder)
    torch.manual_seed(0)
    maker.from_config(config).save_pretrained(folder)
    return str(folder)


def save(shape: str, folder: Path, device: torch.device) -> None:
    """Word `i` of its tokenizer is `w{i}`. Only word 0 ends a response, so nearly all run to their limit."""
    config = transformers.Qwen3Config(
        **SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=40_960, eos_token_id=0
    )
    torch.manual_seed(0)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # As added tokens, special words would also match the start of longer ones; no other word starts with w0.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0")
    tokenizer.save_pretrained(folder)


def token_rows(count: int, length: int, seed: int = 0) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(range(1, SHAPES["tiny"]["vocab_size"]), k=length) for _ in range(count)]


def texts(count: int, length: int) -> list[str]:
    return [" ".join(f"w{token}" for token in row) for row in token_rows(count, length)]
