"""Attention on the CPU, through the C++ extension."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from treadle.kernels import native, replay
from treadle.kernels.attention.segments import Scoring, Segments

MAX_PARTS = 8  # each part of the backward pass has its own copy of dk and dv


def forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> tuple[Tensor, ...]:
    queries, heads, _ = q.shape
    out = q.new_empty(queries, heads, v.shape[2])
    lse = q.new_empty(queries, heads, dtype=torch.float32)
    replay.before_each(segments.plans.clear)  # a replay finds other keys in the segments
    replay.call(lambda: _problem(q, k, v, out, lse, segments, scoring).forward())
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, *results: Tensor
) -> tuple[Tensor, ...]:
    out, lse = results
    rows, kv_heads, _ = k.shape
    threads = torch.get_num_threads()
    parts = min(threads // math.gcd(threads, kv_heads), MAX_PARTS)  # an even share for each thread
    grad, dq = grad.contiguous(), q.new_empty(q.shape)
    dk, dv = (x.new_zeros(rows, parts * kv_heads, x.shape[2], dtype=torch.float32) for x in (k, v))
    _problem(q, k, v, out, lse, segments, scoring).backward(*map(_layout, (grad, dq, dk, dv)), parts)
    return dq, *(functools.reduce(torch.add, x.split(kv_heads, 1)) for x in (dk, dv))


def _problem(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scoring: Scoring
) -> Any:
    extension = native.extension()
    assert extension is not None
    plan = segments.plans.get(extension)
    if plan is None:
        offsets = segments.query_offsets.data_ptr(), segments.key_offsets.data_ptr()
        count, keys = len(segments.key_offsets) - 1, segments.keys
        plan = segments.plans[extension] = extension.AttentionPlan(
            *offsets, count, keys.data_ptr(), len(keys)
        )
    (queries, heads, d), (rows, kv_heads, dv) = q.shape, v.shape
    if queries != plan.queries or rows < plan.rows_needed:
        needs = f"{plan.queries} queries and {plan.rows_needed} rows of keys"
        raise ValueError(f"The segments need {needs}, not {queries} and {rows}.")
    bfloat16, threads = q.dtype == torch.bfloat16, torch.get_num_threads()
    return extension.Attention(
        plan, *map(_layout, (q, k, v, out, lse)), kv_heads, heads // kv_heads, d, dv,
        scoring.scale, scoring.reach, scoring.softcap or 0.0, bfloat16, threads,
    )  # fmt: skip


def _layout(x: Tensor) -> tuple[int, int, int]:
    strides = x.stride()
    return x.data_ptr(), strides[0], strides[1]
