"""Statistics over the episodes that answer one prompt."""

import torch
from torch import Tensor

from treadle.algos.masking import check_shape


def number_episodes(episodes: Tensor | None, rows: int, device: torch.device) -> tuple[Tensor, int]:
    """`[rows]` episode numbers from zero up, and how many there are. By default each row is an episode."""
    if episodes is None:
        return torch.arange(rows, device=device), rows
    check_shape((rows,), "[rows]", episodes=episodes)
    ids, numbers = episodes.unique(return_inverse=True)
    return numbers, len(ids)


class Groups:
    """Which episode each row is part of, and which group each episode is in.

    Methods take and give `[episodes, ...]` tensors, unless they say otherwise.

    Args:
        groups, episodes: `[rows]`, any integers in any order.
        present: `[rows]`, whether a row has tokens. An episode without any is in no real group.
    """

    def __init__(self, groups: Tensor, episodes: Tensor | None, present: Tensor) -> None:
        check_shape(present.shape, "[rows]", groups=groups)
        self.episode, count = number_episodes(episodes, len(groups), groups.device)
        ids, numbers = groups.unique(return_inverse=True)
        group = numbers.new_zeros(count).scatter_(0, self.episode, numbers)
        if episodes is not None and not group[self.episode].equal(numbers):
            raise ValueError("episodes has one id in two groups, but an id must be unique in the batch")
        self.present = present.new_zeros(count).index_add_(0, self.episode, present)
        self._group = group.where(self.present, len(ids))
        self._slots = len(ids) + 1
        self.size = self.sum(torch.ones_like(group))

    def total(self, values: Tensor) -> Tensor:
        """Adds up `[rows, ...]` values over the rows of each episode."""
        return values.new_zeros(len(self._group), *values.shape[1:]).index_add_(0, self.episode, values)

    def sum(self, values: Tensor) -> Tensor:
        """The sum over each episode's group."""
        return self._sums(values)[self._group]

    def max(self, values: Tensor) -> Tensor:
        """The greatest of the `[episodes]` values in each episode's group."""
        greatest = values.new_zeros(self._slots)
        return greatest.scatter_reduce_(0, self._group, values, "amax", include_self=False)[self._group]

    def max_of_others(self, values: Tensor) -> Tensor:
        """The greatest of the `[episodes]` values among the rest of the group, or -inf if there is none."""
        greatest = self.max(values)
        wins = (values == greatest) & (self.sum((values == greatest).long()) == 1)
        return self.max(values.masked_fill(wins, -torch.inf)).where(wins, greatest)

    def mean(self, values: Tensor, weights: Tensor) -> Tensor:
        """The weighted mean over each episode's group, or zero where it has no weight."""
        total = self._sums(weights)
        return (self._sums(values * weights) / total.where(total > 0, 1))[self._group]

    def centre(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """`[episodes]` values less the mean of their group. Equal values give exactly zero."""
        # The mean of equal numbers is not exact, but that of their distances from one of them is.
        values = values - self.max(values)
        return values - self.mean(values, torch.ones_like(values) if weights is None else weights)

    def std(self, values: Tensor) -> Tensor:
        """The sample standard deviation of the `[episodes]` values in each group, or zero for one value."""
        return (self.sum(self.centre(values).square()) / (self.size - 1).clamp(min=1)).sqrt()

    def _sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._slots, *values.shape[1:]).index_add_(0, self._group, values)
