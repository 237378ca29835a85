"""Megatron's config and process groups, from a transformers config and an engine's options."""

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from treadle.engines import models
from treadle.engines.options import EngineOptions
from treadle.engines.ranks import group_timeout
from treadle.protocol import UserError

# The starts of Megatron's options for what treadle does in its own way.
_REPLACED = (
    "account_for_",
    "apply_rope_fusion",
    "attention_backend",
    "cp_comm_type",
    "moe_aux_",
    "moe_expert_capacity_factor",
    "moe_grouped_gemm",
    "moe_router_",
    "moe_z_",
    "mtp_",
    "num_layers_in_",
    "recompute_",
    "rotary_",
    "softmax_scale",
    "virtual_pipeline_",
    "window_size",
)


def transformer_config(text: Any, options: EngineOptions, dtype: torch.dtype) -> TransformerConfig:
    experts = getattr(text, "num_experts", None)
    stages = [["decoder"] * count for count in options.layers_by_stage(text.num_hidden_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    fixed = {
        "num_layers": text.num_hidden_layers,
        "hidden_size": text.hidden_size,
        "ffn_hidden_size": text.moe_intermediate_size if experts else text.intermediate_size,
        "num_attention_heads": text.num_attention_heads,
        "num_query_groups": text.num_key_value_heads,
        "kv_channels": getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": text.rms_norm_eps,
        "activation_func": F.silu,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "add_qkv_bias": text.model_type == "qwen2",
        "qk_layernorm": text.model_type.startswith("qwen3"),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "num_moe_experts": experts,
        "tensor_model_parallel_size": options.tensor_parallel,
        "sequence_parallel": options.tensor_parallel > 1,
        "pipeline_model_parallel_size": options.pipeline_parallel,
        "pipeline_model_parallel_layout": stages if len(stages) > 1 else None,
        "context_parallel_size": options.context_parallel,
        "expert_model_parallel_size": options.expert_parallel,
        "expert_tensor_parallel_size": options.expert_tensor_parallel,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "variable_seq_lengths": True,
        "gradient_accumulation_fusion": False,
        "calculate_per_token_loss": True,  # or else Megatron divides losses that are weighted already
    }
    if experts:
        fixed |= {
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_router_dtype": "fp32",
            "moe_router_pre_softmax": text.model_type == "qwen3_moe" and not text.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
        }
    known = {field.name for field in dataclasses.fields(TransformerConfig)}
    for name in options.megatron:
        if name not in known:
            raise UserError(f"megatron.{name}: Megatron's TransformerConfig has no such option.")
        if name in fixed or name.startswith(_REPLACED):
            raise UserError(f"megatron.{name}: this follows from the model and the other keys. Leave it out.")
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
