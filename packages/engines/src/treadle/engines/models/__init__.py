"""Loads transformers models and adapts them, for the engine and for the native sampler."""

from treadle.engines.models.attention import Attend, cache_bytes_per_token, packed_inputs, packs, single_row
from treadle.engines.models.blocks import Recomputation, blocks_of, compile_blocks, compiles
from treadle.engines.models.device import compute_dtype, default_device, free_memory
from treadle.engines.models.loading import (
    ModelOptions,
    context_length,
    load_config,
    load_model,
    load_tokenizer,
    read_model,
    stop_ids,
)
from treadle.engines.models.probing import agree, probe_tokens

__all__ = [
    "Attend",
    "ModelOptions",
    "Recomputation",
    "agree",
    "blocks_of",
    "cache_bytes_per_token",
    "compile_blocks",
    "compiles",
    "compute_dtype",
    "context_length",
    "default_device",
    "free_memory",
    "load_config",
    "load_model",
    "load_tokenizer",
    "packed_inputs",
    "packs",
    "probe_tokens",
    "read_model",
    "single_row",
    "stop_ids",
]
