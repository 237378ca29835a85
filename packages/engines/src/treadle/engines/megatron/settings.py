"""Megatron's config and process groups, from a transformers config and an engine's options."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from treadle.engines import models
from treadle.engines.megatron.keys import fixed_settings
from treadle.engines.options import EngineOptions
from treadle.engines.ranks import group_timeout
from treadle.protocol import UserError


def transformer_config(text: Any, options: EngineOptions, dtype: torch.dtype) -> TransformerConfig:
    fixed = fixed_settings(text, options, dtype)
    try:
        return TransformerConfig(**fixed, **{"moe_token_dispatcher_type": "alltoall"} | options.megatron)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"megatron: Megatron refuses these options: {error}") from error


def process_groups(options: EngineOptions, device: torch.device) -> ProcessGroupCollection:
    """All ranks call this. `EngineOptions.shares` follows the order in which Megatron lays them out."""
    if not dist.is_initialized():  # Megatron needs groups even on one rank
        dist.init_process_group(models.collectives(device), store=dist.HashStore(), rank=0, world_size=1)
    return _process_groups(
        dist.group.WORLD,
        tensor_model_parallel_size=options.tensor_parallel,
        pipeline_model_parallel_size=options.pipeline_parallel,
        context_parallel_size=options.context_parallel,
        expert_model_parallel_size=options.expert_parallel,
        expert_tensor_parallel_size=options.expert_tensor_parallel,
    )


@functools.cache
def _process_groups(default: Any, **sizes: int) -> ProcessGroupCollection:
    """Megatron remembers one layout. Modules are handed their groups, so that roles may differ in theirs."""
    parallel_state.destroy_model_parallel()  # it only forgets the groups
    minutes = math.ceil(group_timeout(default).total_seconds() / 60)
    parallel_state.initialize_model_parallel(
        **sizes, order="tp-cp-ep-dp-pp", distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is drawn, but the blocks fork its streams
    return ProcessGroupCollection.use_mpu_process_groups()
