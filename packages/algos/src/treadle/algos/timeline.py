"""Time as an episode sees it: one step for each of its actions."""

import torch
from torch import Tensor

from treadle.algos.grouping import number_episodes


class Timeline:
    """Lays the actions of each episode end to end, without the holes of the mask or the breaks between rows.

    Args:
        mask: `[rows, tokens]`, boolean.
        episodes: `[rows]`. The rows of one episode follow one another in the order of the batch.
    """

    def __init__(self, mask: Tensor, episodes: Tensor | None) -> None:
        self._mask = mask
        self._slots: Tensor | None = None  # Stays None if the rows are timelines already.
        episode, count = number_episodes(episodes, len(mask), mask.device)
        if episodes is None and not (mask[:, 1:] & ~mask[:, :-1]).count_nonzero():
            return
        steps = mask.long().cumsum_(1)
        lengths = steps[:, -1:].sum(1)
        totals = lengths.new_zeros(count).index_add_(0, episode, lengths)
        self._shape = (count, max(int(totals.max()), 1) if count else 1)

        order = episode.argsort(stable=True)
        before = torch.empty_like(lengths).scatter_(0, order, lengths[order].cumsum(0)) - lengths
        starts = episode * self._shape[1] + before - (totals.cumsum(0) - totals)[episode]
        # A masked token shares the slot of an earlier action, and adds zero to it.
        self._slots = steps.add_(starts[:, None] - 1).clamp_(min=0).flatten()

    def pack(self, values: Tensor) -> Tensor:
        """`[rows, tokens]`, zero outside the mask, to `[episodes, steps]`, zero after each end."""
        if self._slots is None:
            return values
        packed = values.new_zeros(self._shape)
        packed.view(-1).scatter_add_(0, self._slots, values.flatten())
        return packed

    def unpack(self, values: Tensor) -> Tensor:
        """`[episodes, steps]` to `[rows, tokens]`, zero outside the mask. It may overwrite `values`."""
        if self._slots is not None:
            values = values.flatten().gather(0, self._slots).view(self._mask.shape)
        return values.masked_fill_(~self._mask, 0)


def discounted_sum(values: Tensor, discount: float) -> Tensor:
    """`y_t = x_t + discount * y_{t+1}` along `[episodes, steps]`, in log2(steps) passes."""
    if discount == 1:
        return values.flip(1).cumsum_(1).flip(1)
    sums, spare = values.clone(), torch.empty_like(values)
    reach = 1  # sums[t] covers the steps from t to t + reach - 1.
    while reach < values.shape[1]:
        torch.add(sums[:, :-reach], sums[:, reach:], alpha=discount**reach, out=spare[:, :-reach])
        spare[:, -reach:] = sums[:, -reach:]
        sums, spare, reach = spare, sums, 2 * reach
    return sums
