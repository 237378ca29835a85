"""Runs the norms and gated layers that most families copy from Llama through fused kernels."""

import types
from typing import Any

from torch import Tensor, nn

from treadle.kernels import rms_norm, swiglu


def fuse_layers(model: nn.Module) -> None:
    """Gives a fused `forward` to each module whose own is Llama's, instruction for instruction."""
    from transformers.activations import ACT2FN  # slow to import
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    for module in model.modules():
        if _copies(module, LlamaRMSNorm):
            module.forward = types.MethodType(_norm, module)
        elif _copies(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | type(ACT2FN["silu"])):
            module.forward = types.MethodType(_gated, module)


def _copies(module: nn.Module, original: type[nn.Module]) -> bool:
    ours, theirs = getattr(type(module).forward, "__code__", None), original.forward.__code__
    return all(
        getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts")
    )


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _gated(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
