"""How evenly tokens are spread over experts: the auxiliary loss and the load metrics, for any back end."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from treadle.engines.ranks import Group
from treadle.protocol import Metrics


def balance_loss(
    probs: Tensor, chosen: Tensor, owners: Tensor, lengths: Tensor, reduce: Callable[[Tensor], object] | None
) -> Tensor:
    """The Switch loss of each row by itself, summed over rows, so that it does not depend on their split.

        L = experts * sum_e f_e * P_e

    `f_e` is expert e's share of the row's choices, and `P_e` its mean probability. Even routing gives 1.
    https://arxiv.org/abs/2101.03961, and for each sequence https://arxiv.org/abs/2412.19437.

    Args:
        probs: `[tokens, experts]`, of one layer.
        chosen: `[tokens, k]`.
        owners: `[tokens]`, the row of each.
        lengths: `[rows]`, counting the tokens that other ranks hold.
        reduce: adds a tensor up in place over the ranks that split these rows. Their losses then add up.
    """
    experts = probs.shape[1]
    counts = probs.new_zeros(len(lengths), experts)
    counts.index_put_((owners[:, None], chosen), probs.new_ones(()), accumulate=True)
    if reduce:
        reduce(counts)
    weights = counts * experts / chosen.shape[1] / lengths[:, None].float().square()
    return (probs * weights[owners]).sum()


class Balance:
    """One update's tally. Each token of each layer is added on exactly one rank."""

    def __init__(self, layers: int, experts: int, coefficient: float, device: torch.device) -> None:
        self.coefficient = coefficient
        self._counts = torch.zeros(layers, experts, dtype=torch.long, device=device)
        self._loss = torch.zeros((), device=device)
        self._rows = 1

    def begin(self, rows: int) -> None:
        """`rows` counts those of all ranks."""
        self._rows = max(rows, 1)
        self._counts.zero_()
        self._loss.zero_()

    def add(
        self,
        layer: int,
        probs: Tensor,
        chosen: Tensor,
        owners: Tensor,
        lengths: Tensor,
        reduce: Callable[[Tensor], object] | None = None,
    ) -> Tensor | float:
        """Takes a layer's routing at a micro-batch's sources, as `balance_loss` does. Returns a loss."""
        self._counts[layer].scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        if not self.coefficient:
            return 0.0
        loss = balance_loss(probs, chosen, owners, lengths, reduce) / (self._rows * len(self._counts))
        self._loss += loss.detach()
        return self.coefficient * loss

    def metrics(self, ranks: Group) -> Metrics:
        """All ranks call this together."""
        counts, losses = zip(*ranks.gather((self._counts.cpu().numpy(), float(self._loss))), strict=True)
        load = np.sum(counts, 0)
        if not load.any():
            return {}
        peaks = load.max(1) / load.mean(1)
        return {
            "expert_load_max": float(peaks.max()),
            "expert_load_mean_max": float(peaks.mean()),
            "expert_load_unused": float((load == 0).mean()),
            **({"router_aux_loss": sum(losses)} if self.coefficient else {}),
        }
