"""Models of real shapes with random weights, for a machine that has no network."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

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
