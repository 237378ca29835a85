"""Sequence parallelism: each rank has a slice of a pass's tokens, and in attention a slice of its heads.

DeepSpeed Ulysses, https://arxiv.org/abs/2309.14509.
"""

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from treadle.engines import models
from treadle.engines.packing import MicroBatch
from treadle.engines.ranks import Group
from treadle.protocol import UserError


def check(model: Any, size: int) -> None:
    if not models.packs(model):
        raise UserError(
            f"sequence_parallel: {type(model).__name__} takes padded batches, whose rows cannot be split "
            "over ranks. Set it to 1."
        )
    if (heads := model.config.get_text_config().num_attention_heads) % size:
        raise UserError(f"sequence_parallel: {size} does not divide the model's {heads} attention heads.")


def split(micro: MicroBatch, group: Group) -> MicroBatch:
    """This rank's slice of a packed micro-batch."""
    tokens, positions = micro.inputs["input_ids"][0], micro.inputs["position_ids"][0]
    width = -(-len(tokens) // group.size)
    start = group.rank * width
    attend = functools.partial(_attend, group, micro.inputs["attend"], len(tokens))
    tokens, positions = (F.pad(x, (0, -len(x) % group.size)) for x in (tokens, positions))
    inputs = models.packed_inputs(tokens[start : start + width], positions[start : start + width], attend)
    held = (micro.sources // width == group.rank).nonzero()[:, 0]
    return dataclasses.replace(micro, inputs=inputs, sources=micro.sources[held] - start, held=held)


def join(values: Tensor, held: Tensor, length: int, group: Group) -> Tensor:
    """Every rank's values for the tokens that it holds. A gradient flows only to this rank's."""
    joined = values.new_zeros(length).index_put_((held,), values.detach())
    dist.all_reduce(joined, group=group.handle)
    return joined.index_put((held,), values)


def _attend(
    group: Group, attend: models.Attend, length: int, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    # Where the ranks do not divide the key heads, several ranks get a copy of the same one.
    if (copies := group.size // math.gcd(k.shape[1], group.size)) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    parts = [x.reshape(len(x), group.size, -1).transpose(0, 1) for x in (q, k, v)]  # [ranks, tokens, width]
    mine = _Exchange.apply(torch.cat(parts, 2), group).flatten(0, 1)[:length]
    q, k, v = (
        part.unflatten(1, (-1, x.shape[2]))
        for part, x in zip(mine.split([part.shape[2] for part in parts], 1), (q, k, v), strict=True)
    )
    output = F.pad(attend(q, k, v, **options), (0, 0, 0, 0, 0, -length % group.size))
    return _Exchange.apply(output.unflatten(0, (group.size, -1)), group).transpose(0, 1).flatten(1, 2)


class _Exchange(torch.autograd.Function):
    """Sends entry `i` of the first dimension to rank `i`. It is its own inverse."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Group) -> Tensor:
        ctx.group = group
        received = sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), group=group.handle)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchange.apply(grad, ctx.group), None
