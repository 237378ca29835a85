"""Loads transformers models and adapts them, for the engine and for the native sampler."""

from treadle.engines.models.attention import Attend, cache_bytes_per_token, packed_inputs, packs, single_row
from treadle.engines.models.blocks import Recomputation, blocks_of, compile_blocks, compiles
from treadle.engines.models.classifying import head_of
from treadle.engines.models.device import collectives, compute_dtype, default_device, free_memory
from treadle.engines.models.fusion import take_over_linears
from treadle.engines.models.host import share_host, usable_cpus
from treadle.engines.models.loading import (
    ModelOptions,
    adapt,
    context_length,
    empty_model,
    experts_as_published,
    generation_config,
    load_config,
    load_model,
    load_tokenizer,
    place,
    read_model,
    read_placed,
    stop_ids,
    stored_weights,
    with_score_head,
)
from treadle.engines.models.lora import Adapter, quantizable
from treadle.engines.models.probing import agree, probe_tokens
from treadle.engines.models.processing import ImageProcessor
from treadle.engines.models.rebinding import calls, rebound
from treadle.engines.models.routing import Routed, Routers, has_experts, routed_layers, routers_of
from treadle.engines.models.vision import Pictures, grid_positions, mark_images, takes_images, tower_of

__all__ = [
    "Adapter",
    "Attend",
    "ImageProcessor",
    "ModelOptions",
    "Pictures",
    "Recomputation",
    "Routed",
    "Routers",
    "adapt",
    "agree",
    "blocks_of",
    "cache_bytes_per_token",
    "calls",
    "collectives",
    "compile_blocks",
    "compiles",
    "compute_dtype",
    "context_length",
    "default_device",
    "empty_model",
    "experts_as_published",
    "free_memory",
    "generation_config",
    "grid_positions",
    "has_experts",
    "head_of",
    "load_config",
    "load_model",
    "load_tokenizer",
    "mark_images",
    "packed_inputs",
    "packs",
    "place",
    "probe_tokens",
    "quantizable",
    "read_model",
    "read_placed",
    "rebound",
    "routed_layers",
    "routers_of",
    "share_host",
    "single_row",
    "stop_ids",
    "stored_weights",
    "take_over_linears",
    "takes_images",
    "tower_of",
    "usable_cpus",
    "with_score_head",
]
