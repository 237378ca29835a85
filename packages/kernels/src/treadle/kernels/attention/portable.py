"""Attention in plain PyTorch, for any device and dtype, one block of queries at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from treadle.kernels.attention.segments import Scoring, Segments

BLOCK = 128  # queries; the scores in memory are [heads, BLOCK, keys]


def forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> tuple[Tensor, ...]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    for queries, rows in _blocks(segments, scoring.reach):
        out[queries] = _attend(_widen(q[queries]), _widen(k[rows]), _widen(v[rows]), scoring)
    return (out,)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, *_: Tensor
) -> tuple[Tensor, ...]:
    dq, dk, dv = (_widen(torch.zeros_like(x)) for x in (q, k, v))
    for queries, rows in _blocks(segments, scoring.reach):
        block_q, block_k, block_v = (
            _widen(x).requires_grad_() for x in (q.detach()[queries], k[rows], v[rows])
        )
        with torch.enable_grad():
            out = _attend(block_q, block_k, block_v, scoring)
        dq[queries], block_dk, block_dv = torch.autograd.grad(out, (block_q, block_k, block_v), grad[queries])
        dk.index_add_(0, rows, block_dk)
        dv.index_add_(0, rows, block_dv)
    return dq, dk, dv


def _blocks(segments: Segments, window: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of queries, each with the rows of the keys that it sees, the last of which are its own."""
    query_spans, key_spans = map(itertools.pairwise, segments.host_offsets())
    for (query_start, query_end), (key_start, key_end) in zip(query_spans, key_spans, strict=True):
        shift = key_end - query_end  # from a query to its own key
        for start in range(query_start, query_end, BLOCK):
            end = min(start + BLOCK, query_end)
            first = max(key_start, start + shift - window + 1)
            yield slice(start, end), segments.keys[first : end + shift]


def _attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    positions = torch.arange(len(k), device=q.device)
    distance = positions[-len(q) :, None] - positions
    hidden = (distance < 0) | (distance >= scoring.reach)
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)) * scoring.scale, k)
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
