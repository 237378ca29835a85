"""Runs linear layers, and the norm, gated layer and rotation that most copy from Llama, through kernels."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.engines.models.rebinding import calls, rebound
from treadle.kernels import linear, rms_norm, rotary, swiglu

_ROTATE = "apply_rotary_pos_emb"


def fuse_layers(model: nn.Module) -> None:
    """Gives a fused `forward` to each module whose own is Llama's, instruction for instruction."""
    from transformers.activations import ACT2FN  # slow to import
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    for module in model.modules():
        if _copies(module, LlamaRMSNorm):
            module.forward = types.MethodType(_norm, module)
        elif _copies(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | type(ACT2FN["silu"])):
            module.forward = types.MethodType(_gated, module)


def take_over_linears(model: nn.Module) -> None:
    """Runs the plain linear layers through `kernels.linear`, with a layer's `add_product` if it gets one."""
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module).setdefault("forward", types.MethodType(_linear, module))


def fuse_rotations(model: nn.Module) -> None:
    """The rotation is a global of the family's file, so each attention gets its code with other globals.

    It does without the decorators, which only rename the argument for a cache that packing does not use.
    """
    for module in model.modules():
        if (original := calls(module, _ROTATE)) and _rotates_as_llama(original):
            module.forward = rebound(module, {_ROTATE: functools.partial(_rotate, original)})


@functools.cache
def _rotates_as_llama(original: Any) -> bool:
    q, k, cos, sin = torch.arange(96.0).cos().view(4, 1, 3, 1, 8)
    example = (q, k, cos[:, 0], sin[:, 0])
    try:
        torch.testing.assert_close(_rotate(None, *example), original(*example))
    except Exception:  # it rotates in another way, or takes other arguments
        return False
    return True


def _rotate(original: Any, *args: Tensor, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4:
        return original(*args, **kwargs)
    q, k, cos, sin = args  # [batch, heads, tokens, size], and the angles without heads
    if cos.dtype != q.dtype or cos.shape != (q.shape[0], *q.shape[2:]) or k.shape[2:] != q.shape[2:]:
        return original(*args)
    return rotary(q.transpose(1, 2), cos, sin).transpose(1, 2), rotary(k.transpose(1, 2), cos, sin).transpose(
        1, 2
    )


def _copies(module: nn.Module, original: type[nn.Module]) -> bool:
    ours, theirs = getattr(type(module).forward, "__code__", None), original.forward.__code__
    return all(
        getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts")
    )


def _linear(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias, vars(self).get("add_product"))


def _norm(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _gated(self: Any, x: Tensor) -> Tensor:
    def finish(gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(swiglu(gate, up))

    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return finish(self.gate_proj(x), self.up_proj(x))
    # The product is a fifth of what a block saves. Recomputing it stops short of the matrix product.
    return checkpoint(
        finish, self.gate_proj(x), self.up_proj(x), use_reentrant=False, preserve_rng_state=False
    )
