"""The distributed optimizer: of the ranks that have a parameter, one keeps its master and moments."""

import functools
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.engines.megatron.mapping import Share
from treadle.engines.optimizer import Optimizer
from treadle.engines.options import TrainOptions
from treadle.engines.ranks import Ranks


class DistributedOptimizer(Optimizer):
    """Gradients are summed on each parameter's owner, which steps it and broadcasts the result.

    Args:
        shares: all that train, by name.
        masters: those of the ones that this rank owns.
    """

    def __init__(
        self, shares: Mapping[str, Share], masters: Mapping[str, Tensor], options: TrainOptions, ranks: Ranks
    ) -> None:
        super().__init__({name: shares[name].parameter for name in masters}, masters, options, ranks)
        self._shares = shares
        # A rank adds up gradients also for the parameters whose masters it lacks.
        self._buffers = {n: torch.empty(s.parameter.shape) for n, s in shares.items() if s.parameter.is_cpu}
        for name in shares.keys() - masters.keys():
            shares[name].parameter.register_post_accumulate_grad_hook(functools.partial(self._collect, name))

    def refresh_model(self) -> None:
        super().refresh_model()
        for share in self._shares.values():
            if share.copies.size() > 1:
                dist.broadcast(share.parameter.detach(), group=share.copies, group_src=share.owner)

    def _sum_over_ranks(self, gradients: dict[str, Tensor]) -> float:
        counted = []
        for name, share in self._shares.items():
            if (gradient := gradients.pop(name, None)) is None:
                gradient = torch.zeros_like(share.parameter, dtype=torch.float32)
            if share.tied is not None:
                dist.all_reduce(gradient, group=share.tied)
            if share.copies.size() > 1:
                dist.reduce(gradient, group=share.copies, group_dst=share.owner)
            if share.owned:
                gradients[name] = gradient
                counted += [gradient] * share.counts
        return math.hypot(*self._ranks.world.gather(float(torch.nn.utils.get_total_norm(counted))))
