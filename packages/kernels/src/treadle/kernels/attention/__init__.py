"""One attention for training on a prefix tree, prefill and paged decode.

An implementation is a module with two functions. `forward` returns the output, then whatever else it
wants kept; `backward` gets all of those back after its other arguments.
"""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from treadle.kernels import native
from treadle.kernels.attention import cpu, portable, varlen
from treadle.kernels.attention.segments import Scoring, Segments

__all__ = ["Segments", "attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal grouped-query attention of each segment's queries to its keys.

    It is differentiable in `q`, `k` and `v`, in memory linear in the tokens. The forward pass reads no
    row of `k` or `v` that `segments` does not name, so they may be a mostly uninitialised cache.

    Args:
        q: `[queries, heads, d]`.
        k: `[rows, kv_heads, d]`.
        v: `[rows, kv_heads, dv]`.
        scale: multiplies the scores.
        window: a query sees itself and `window - 1` keys before.
        softcap: the scaled scores become `softcap * tanh(scores / softcap)`.

    Returns:
        `[queries, heads, dv]`, contiguous.
    """
    scoring = Scoring(scale, window, softcap)
    _check(q, k, v, segments, scoring)
    if not q.stride(2) == k.stride(2) == v.stride(2) == 1:
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    differentiable = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    path = _choose(q, v, segments, scoring, differentiable)
    if differentiable:
        return cast(Tensor, _Attention.apply(path, q, k, v, segments, scoring))
    return cast(Tensor, path.forward(q, k, v, segments, scoring)[0])


def _check(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> None:
    """The kernels take raw addresses, so nothing after this would notice a mismatch."""
    (_, heads, d), (rows, kv_heads, _) = q.shape, v.shape
    if k.shape != (rows, kv_heads, d) or not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"The shapes of q, k and v do not match: {q.shape}, {k.shape} and {v.shape}.")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v need one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device == segments.keys.device:
        raise ValueError("q, k, v and the segments must be on one device.")
    if (scoring.window is not None and scoring.window < 1) or (
        scoring.softcap is not None and scoring.softcap <= 0
    ):
        raise ValueError(
            f"window and softcap must be positive or None, not {scoring.window} and {scoring.softcap}."
        )


def _choose(q: Tensor, v: Tensor, segments: Segments, scoring: Scoring, differentiable: bool) -> ModuleType:
    if not q.numel():
        return portable
    if q.device.type == "cuda":  # under MindSpeed, `is_cuda` holds for an NPU's tensors
        if segments.max_queries == 1 and not differentiable and q.dtype != torch.float64 and _has_triton():
            return importlib.import_module(f"{__name__}.decode_triton")
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A CUDA graph can hold attention only for a decode step, and that needs triton."
            )
        return varlen if varlen.supports(q, v, scoring) else portable
    if q.is_cpu and q.dtype in (torch.float32, torch.bfloat16) and native.extension():
        return cpu
    return portable


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, path: ModuleType, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring
    ) -> Any:
        results = path.forward(q, k, v, segments, scoring)
        ctx.save_for_backward(q, k, v, *results)
        ctx.path, ctx.segments, ctx.scoring = path, segments, scoring
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, *results = ctx.saved_tensors
        return None, *ctx.path.backward(grad, q, k, v, ctx.segments, ctx.scoring, *results), None, None
