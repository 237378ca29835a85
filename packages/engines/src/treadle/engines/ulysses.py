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
from treadle.engines.lockstep import Lockstep
from treadle.engines.packing import MicroBatch
from treadle.engines.ranks import Group
from treadle.protocol import UserError


def check_split(model: Any, ranks: int) -> None:
    if not models.packs(model):
        raise UserError(
            f"sequence_parallel: {type(model).__name__} takes padded batches, whose rows cannot be split "
            "over ranks. Set it to 1."
        )
    if (heads := model.config.get_text_config().num_attention_heads) % ranks:
        raise UserError(f"sequence_parallel: {ranks} does not divide the model's {heads} heads.")


class Ulysses:
    """Splits passes over `group`, whose ranks all have the same micro-batches."""

    def __init__(self, group: Group, lockstep: Lockstep) -> None:
        self._group = group
        self._lockstep = lockstep

    def split(self, micro: MicroBatch) -> MicroBatch:
        """This rank's slice of a packed micro-batch."""
        tokens, positions = micro.inputs["input_ids"][0], micro.inputs["position_ids"].squeeze(-2)
        size, rank = self._group.size, self._group.rank
        attend = functools.partial(self._attend, micro.inputs["attend"], len(tokens))
        padding = (0, -len(tokens) % size)
        tokens, positions = (F.pad(x, padding).chunk(size, -1)[rank] for x in (tokens, positions))
        held = (micro.sources // len(tokens) == rank).nonzero()[:, 0]
        inputs = models.packed_inputs(tokens, positions, attend)
        if (pictures := micro.inputs.get("pictures")) is not None:
            inputs["pictures"] = pictures.between(rank * len(tokens), (rank + 1) * len(tokens))
        routes = micro.routes
        if routes is not None:
            routes = F.pad(routes, (0, 0, 0, 0, 0, -len(routes) % size)).chunk(size)[rank]
        sources = micro.sources[held] % len(tokens)
        return dataclasses.replace(micro, inputs=inputs, sources=sources, held=held, routes=routes)

    def hollow(self, micro: MicroBatch) -> MicroBatch:
        """Exchanges as much as the slice `micro` does, but computes and keeps next to nothing."""
        tokens, positions = micro.inputs["input_ids"][0], micro.inputs["position_ids"].squeeze(-2)

        def shaped(q: Tensor, _: Tensor, v: Tensor) -> Tensor:
            return v[:, :1].expand(-1, q.shape[1], -1)

        def attend(*states: Tensor, **_: Any) -> Tensor:
            widened = (x[:1].expand(len(tokens), -1, -1) for x in states)
            return self._attend(shaped, len(tokens) * self._group.size, *widened)[:2].clone()

        inputs, nothing = models.packed_inputs(tokens[:2], positions[..., :2], attend), micro.sources[:0]
        return dataclasses.replace(micro, inputs=inputs, sources=nothing, held=nothing, routes=None)

    def join(self, values: Tensor, held: Tensor, length: int) -> Tensor:
        """Every rank's values for the tokens that it holds. A gradient flows only to this rank's."""
        joined = values.new_zeros(length, *values.shape[1:]).index_put_((held,), values.detach())
        self.add_up(joined)
        return joined.index_put((held,), values)

    def add_up(self, values: Tensor) -> None:
        """Over the ranks, in place."""
        self._lockstep.call(dist.all_reduce, values, group=self._group.handle)

    def _attend(
        self, attend: models.Attend, length: int, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        size = self._group.size
        # Where the ranks do not divide the key heads, several ranks get a copy of the same one.
        if (copies := size // math.gcd(k.shape[1], size)) > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        parts = [x.reshape(len(x), size, -1).transpose(0, 1) for x in (q, k, v)]  # [ranks, tokens, width]
        mine = _Exchange.apply(torch.cat(parts, 2), self._exchange).flatten(0, 1)[:length]
        q, k, v = (
            part.unflatten(1, (-1, x.shape[2]))
            for part, x in zip(mine.split([part.shape[2] for part in parts], 1), (q, k, v), strict=True)
        )
        output = F.pad(attend(q, k, v, **options), (0, 0, 0, 0, 0, -length % size))
        return _Exchange.apply(output.unflatten(0, (size, -1)), self._exchange).transpose(0, 1).flatten(1, 2)

    def _exchange(self, sent: Tensor) -> Tensor:
        """Entry `i` of the first dimension goes to rank `i`."""
        received = sent.new_empty(sent.shape)
        self._lockstep.call(dist.all_to_all_single, received, sent.contiguous(), group=self._group.handle)
        return received


class _Exchange(torch.autograd.Function):
    """The exchange is its own inverse."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, exchange: Any) -> Any:
        ctx.exchange = exchange
        return exchange(sent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.exchange(grad), None
