"""Loads transformers models and adapts them, for the engine and for the native sampler."""

from treadle.engines.models.attention import Attend, cache_bytes_per_token, packed_inputs, packs, single_row
from treadle.engines.models.blocks import Recomputation, blocks_of, compile_blocks, compiles
from treadle.engines.models.device import compute_dtype, default_device, free_memory
from treadle.engines.models.host import share_host, usable_cpus
from treadle.engines.models.loading import (
    ModelOptions,
    adapt,
    context_length,
    load_config,
    load_model,
    load_tokenizer,
    place,
    read_model,
    stop_ids,
)
from treadle.engines.models.probing import agree, probe_tokens
from treadle.engines.models.routing import Routed, Routers, has_experts, routers_of

__all__ = [
    "Attend",
    "ModelOptions",
    "Recomputation",
    "Routed",
    "Routers",
    "adapt",
    "agree",
    "blocks_of",
    "cache_bytes_per_token",
    "compile_blocks",
    "compiles",
    "compute_dtype",
    "context_length",
    "default_device",
    "free_memory",
    "has_experts",
    "load_config",
    "load_model",
    "load_tokenizer",
    "packed_inputs",
    "packs",
    "place",
    "probe_tokens",
    "read_model",
    "routers_of",
    "share_host",
    "single_row",
    "stop_ids",
    "usable_cpus",
]
