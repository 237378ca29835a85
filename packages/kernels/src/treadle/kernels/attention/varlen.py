"""Training and prefill on CUDA: PyTorch's variable-length flash attention, on gathered keys.

These are the operators under `torch.nn.attention.varlen`. Its wrapper would keep the gathered keys of every
layer for the backward pass, and in torch 2.11 it has no option for the grouped heads that they support.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.kernels.attention.segments import Scoring, Segments


def supports(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    d = q.shape[2]
    half = q.dtype in (torch.float16, torch.bfloat16)
    fits = half and d == v.shape[2] and d % 8 == 0 and d <= 256 and scoring.softcap is None
    built = torch.backends.cuda.is_flash_attention_available()
    return fits and built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> tuple[Tensor, ...]:
    out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        *_gather(q, k, v, segments), **_options(segments, scoring), return_debug_mask=False
    )
    return out, lse, rng_state, unused


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, *results: Tensor
) -> tuple[Tensor, ...]:
    out, lse, rng_state, unused = results
    inputs = grad.contiguous(), *_gather(q, k, v, segments), out, lse
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        *inputs, **_options(segments, scoring), rng_state=rng_state, unused=unused
    )
    # Unlike index_add_, this sorts the rows, and so adds those of a shared prefix in a fixed order.
    rows, shape = _rows(segments), k.shape
    return dq, *(x.new_zeros(shape).index_put_((rows,), x, accumulate=True) for x in (dk.float(), dv.float()))


def _rows(segments: Segments) -> Tensor:
    return segments.keys[: segments.host_offsets()[1][-1]]


def _gather(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> tuple[Tensor, Tensor, Tensor]:
    rows = _rows(segments)
    return q.contiguous(), k.index_select(0, rows), v.index_select(0, rows)


def _options(segments: Segments, scoring: Scoring) -> dict[str, Any]:
    return {
        "cum_seq_q": segments.query_offsets,
        "cum_seq_k": segments.key_offsets,
        "max_q": max(segments.max_queries, 2),  # at 1 the operator regroups the heads, and its lse with them
        "max_k": segments.max_keys,
        "dropout_p": 0.0,
        "is_causal": True,  # aligned bottom-right
        "scale": scoring.scale,
        "window_size_left": scoring.reach - 1 if scoring.reach < segments.max_keys else -1,
        "window_size_right": 0,
    }
