"""Moves stretches of a flat tensor to other places: all that selecting and padding rows comes to.

Places are worked out in NumPy, whose calls on small arrays cost a fraction of torch's.
"""

import functools

import numpy as np
import torch
from torch import Tensor

_LONG = 128  # on average; from here a copy for each stretch is faster than an index for each entry


class Runs:
    """Stretch `i` has `lengths[i]` entries, and goes from `sources[i]` to `targets[i]` in `size` entries.

    The targets rise, and the stretches there do not overlap.
    """

    def __init__(self, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray, size: int) -> None:
        self._sources, self._targets, self._lengths = sources, targets, lengths
        self._size = size
        self._total = int(lengths.sum())

    def move(self, values: Tensor, fill: float = 0) -> Tensor:
        """Gradients flow through it."""
        shape, fills = (self._size, *values.shape[1:]), self._total < self._size
        if values.is_cpu and not values.requires_grad and self._total >= _LONG * len(self._lengths):
            result = values.new_full(shape, fill) if fills else values.new_empty(shape)
            source, target = as_numpy(values), as_numpy(result)
            for start, place, length in zip(*self._lists, strict=True):
                target[place : place + length] = source[start : start + length]
            return result
        taken = values.index_select(0, self._reads.to(values.device))
        if not fills:
            return taken
        return values.new_full(shape, fill).index_copy_(0, self._writes.to(values.device), taken)

    @functools.cached_property
    def _lists(self) -> list[list[int]]:
        return [array.tolist() for array in (self._sources, self._targets, self._lengths)]

    @functools.cached_property
    def _reads(self) -> Tensor:
        return self._entries(self._sources)

    @functools.cached_property
    def _writes(self) -> Tensor:
        return self._entries(self._targets)

    def _entries(self, starts: np.ndarray) -> Tensor:
        shifts = starts - offsets_of(self._lengths)[:-1]
        return torch.from_numpy(shifts.repeat(self._lengths) + np.arange(self._total))


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each begins when they lie end to end, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def as_numpy(values: Tensor) -> np.ndarray:
    """The same memory. NumPy lacks bfloat16, so that shows as integers."""
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy()


def true_runs(mask: Tensor, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start and length of each stretch in which `mask` holds, none crossing a row's end.

    Also the offsets of the rows once only those entries are left.
    """
    flags = mask.bool().numpy(force=True)
    cuts = np.union1d((flags[1:] != flags[:-1]).nonzero()[0] + 1, offsets)
    kept, lengths = flags[cuts[:-1]], np.diff(cuts)
    return cuts[:-1][kept], lengths[kept], offsets_of(lengths * kept)[cuts.searchsorted(offsets)]
