"""Moves stretches of a flat tensor to other places: all that selecting and padding rows comes to."""

import functools

import torch
from torch import Tensor

_LONG = 128  # on average; from here a copy for each stretch is faster than an index for each entry


class Runs:
    """Stretch `i` has `lengths[i]` entries, and goes from `sources[i]` to `targets[i]` in `size` entries."""

    def __init__(self, sources: Tensor, targets: Tensor, lengths: Tensor, size: int) -> None:
        self._sources, self._targets, self._lengths = sources, targets, lengths
        self._size = size
        self._total = int(lengths.sum())

    def move(self, values: Tensor, fill: float = 0) -> Tensor:
        """Gradients flow through it."""
        shape = (self._size, *values.shape[1:])
        result = values.new_empty(shape) if self._total == self._size else values.new_full(shape, fill)
        if values.is_cpu and not values.requires_grad and self._total >= _LONG * len(self._lengths):
            same_size = torch.int16 if values.dtype == torch.bfloat16 else values.dtype  # NumPy lacks it
            source, target = values.view(same_size).numpy(), result.view(same_size).numpy()
            for start, place, length in zip(*self._lists, strict=True):
                target[place : place + length] = source[start : start + length]
            return result
        sources, targets = (index.to(values.device) for index in self._indices)
        return result.index_copy_(0, targets, values.index_select(0, sources))

    @functools.cached_property
    def _lists(self) -> list[list[int]]:
        return [tensor.tolist() for tensor in (self._sources, self._targets, self._lengths)]

    @functools.cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        lengths = self._lengths
        run = torch.repeat_interleave(lengths, output_size=self._total)
        within = torch.arange(self._total, device=lengths.device) - (lengths.cumsum(0) - lengths)[run]
        return self._sources[run] + within, self._targets[run] + within


def true_runs(mask: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The start and length of each stretch in which `mask` holds, none crossing a row's end.

    Also the offsets of the rows once only those entries are left.
    """
    flags = mask.bool().numpy(force=True)
    changes = torch.from_numpy((flags[1:] != flags[:-1]).nonzero()[0] + 1)
    cuts = torch.cat([changes, offsets.cpu()]).unique()
    kept = torch.from_numpy(flags[cuts[:-1].numpy()])
    before = torch.nn.functional.pad((cuts.diff() * kept).cumsum(0), (1, 0))
    found = cuts[:-1][kept], cuts.diff()[kept], before[torch.searchsorted(cuts, offsets.cpu())]
    starts, lengths, left = (tensor.to(offsets.device) for tensor in found)
    return starts, lengths, left
