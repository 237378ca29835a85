"""A decode step on CUDA, straight from a cache with pages of one token.

The launch depends only on the shapes of the tensors, so a CUDA graph can replay it with other keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.attention.segments import Scoring, Segments

PROGRAMS = 2048  # several waves on a large GPU; a smaller batch splits its keys to get near this
MAX_SPLITS = 32
TILE_BYTES = 16384  # of keys in one step of a program


def forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> tuple[Tensor, ...]:
    (queries, heads, d), (_, kv_heads, dv) = q.shape, v.shape
    if queries != len(segments.key_offsets) - 1:
        raise ValueError(f"The segments need {len(segments.key_offsets) - 1} queries, not {queries}.")
    splits = min(max(PROGRAMS // (queries * kv_heads), 1), MAX_SPLITS)
    out = q.new_empty(queries, heads, dv)
    parts = out if splits == 1 else q.new_empty(queries, heads, splits, dv, dtype=torch.float32)
    lse = q.new_empty(queries, heads, splits, dtype=torch.float32)
    group = heads // kv_heads
    block = min(max(TILE_BYTES // (_padded(max(d, dv)) * q.element_size()), 16), 64)
    with torch.cuda.device_of(q):
        # Neighbouring programs take adjacent heads, then sequences whose shared prefix is in the L2 cache.
        _attend[queries * kv_heads, splits](
            q, k, v, segments.key_offsets, segments.keys, parts, lse,
            *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], scoring.scale, scoring.reach,
            SOFTCAP=scoring.softcap, KV_HEADS=kv_heads, GROUP=group, D=d, DV=dv,
            PADDED_GROUP=_padded(group), PADDED_D=_padded(d), PADDED_DV=_padded(dv), BLOCK=block,
            num_warps=4, num_stages=3,
        )  # fmt: skip
        if splits > 1:
            _merge[(queries * heads,)](
                parts, lse, out, splits, SPLITS=MAX_SPLITS, DV=dv, PADDED_DV=_padded(dv)
            )
    return (out,)


def _padded(size: int) -> int:
    """A side of `tl.dot`."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    q, k, v, key_offsets, keys, parts, lse,
    q_token, q_head, k_token, k_head, v_token, v_head, scale, window,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_D: tl.constexpr, PADDED_DV: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The query heads of one KV head attend to one split of one sequence. An empty split gives zeros."""
    query, kv_head = tl.program_id(0) // KV_HEADS, (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    end = tl.load(key_offsets + query + 1)
    start = tl.maximum(tl.load(key_offsets + query), end - window)
    share = tl.cdiv(end - start, splits * BLOCK) * BLOCK
    start += split * share
    end = tl.minimum(end, start + share)

    members, dims, value_dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_D), tl.arange(0, PADDED_DV)
    heads, is_head = kv_head * GROUP + members, members < GROUP
    q += query.to(tl.int64) * q_token + heads[:, None] * q_head + dims
    stacked = tl.load(q, is_head[:, None] & (dims < D), other=0.0)
    k += kv_head * k_head
    v += kv_head * v_head

    top = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    output = tl.zeros([PADDED_GROUP, PADDED_DV], tl.float32)
    for first in range(start, end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        is_key = index < end
        rows = tl.load(keys + index, is_key, other=0).to(tl.int64)[:, None]
        block_k = tl.load(k + rows * k_token + dims, is_key[:, None] & (dims < D), other=0.0)
        block_v = tl.load(v + rows * v_token + value_dims, is_key[:, None] & (value_dims < DV), other=0.0)
        scores = tl.dot(stacked, tl.trans(block_k), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        scores = tl.where(is_key, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(block_v.dtype), block_v, output * decay[:, None], input_precision="ieee")
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    part = (query * KV_HEADS * GROUP + heads) * splits + split
    tl.store(
        parts + part[:, None] * DV + value_dims, output / total[:, None], is_head[:, None] & (value_dims < DV)
    )
    tl.store(lse + part, top + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def _merge(  # type: ignore[no-untyped-def]
    parts, lse, out, splits, SPLITS: tl.constexpr, DV: tl.constexpr, PADDED_DV: tl.constexpr
):
    """Averages the splits of one query head, each by its share of the softmax."""
    row, split, dims = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, PADDED_DV)
    part, is_part = row * splits + split, split < splits
    logs = tl.load(lse + part, is_part, other=-float("inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    outputs = tl.load(parts + part[:, None] * DV + dims, is_part[:, None] & (dims < DV), other=0.0)
    tl.store(out + row * DV + dims, tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0), dims < DV)
