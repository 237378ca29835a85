"""One attention for training on a prefix tree, prefill and paged decode.

An implementation is a module with two functions. `forward` returns the output, then whatever else it
wants kept; `backward` gets all of those back after its other arguments.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.attention import portable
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
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        out: Tensor = _Attention.apply(portable, q, k, v, segments, scoring)
    else:
        out = portable.forward(q, k, v, segments, scoring)[0]
    return out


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
