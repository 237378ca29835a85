"""The options of Megatron's `TransformerConfig`: those that treadle sets, and those that a user may."""

import ast
import difflib
import importlib.util
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from treadle.engines.options import EngineOptions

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
# With these, Transformer Engine would read the weights otherwise, keep stale copies of them, hold their
# gradients back, or need buffers that only Megatron's own trainer makes.
_LACKING = (
    "delay_wgrad_",
    "fp4",
    "fp8",
    "init_model_with_meta_device",
    "layernorm_zero_centered_gamma",
    "quant_recipe",
    "tp_comm_",
    "use_te_activation_func",
)
_SOURCES = {
    "TransformerConfig": "transformer/transformer_config.py",
    "ModelParallelConfig": "model_parallel_config.py",
}


def fixed_settings(text: Any, options: EngineOptions, dtype: torch.dtype) -> dict[str, Any]:
    """What follows from a transformers config and an engine's options."""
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
    return fixed


def refused_key(text: Any, options: EngineOptions) -> str | None:
    """What is wrong with the first of `options.megatron` that cannot be passed on."""
    known = _declared() if options.megatron else []
    for name in options.megatron:
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            return f"megatron.{name}: Megatron's TransformerConfig has no such option.{hint}"
        if name in fixed_settings(text, options, torch.float32) or name.startswith(_REPLACED):
            return f"megatron.{name}: this follows from the model and the other keys. Leave it out."
        if name.startswith(_LACKING):
            return f"megatron.{name}: the Megatron back end cannot train with this. Leave it out."
    return None


def _declared() -> list[str]:
    """From the source: importing Megatron may need a device, and on an NPU must wait for MindSpeed."""
    spec: Any = importlib.util.find_spec("megatron.core")
    return [
        ast.unparse(line.target)
        for name, file in _SOURCES.items()
        for node in ast.parse(Path(spec.origin).parent.joinpath(file).read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name == name
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]
