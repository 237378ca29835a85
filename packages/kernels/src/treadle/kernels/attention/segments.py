"""Which keys each query attends to, and how it scores them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Segments:
    """Runs of queries, each the last tokens of a sequence whose keys may lie anywhere in `k` and `v`.

    Segment i has the queries `query_offsets[i]:query_offsets[i + 1]`. Its keys are the rows
    `keys[key_offsets[i]:key_offsets[i + 1]]`, in sequence order. Attention is causal and aligned
    bottom-right, so a segment has at least one query, and no more queries than keys.

    Build one for each forward pass and give it to every layer: it keeps the plans made from it. Its
    tensors may be overwritten only between the replays of a recorded decode step.
    """

    query_offsets: Tensor  # [segments + 1], int32, on the device of the queries
    key_offsets: Tensor  # [segments + 1], likewise
    keys: Tensor  # [key_offsets[-1]] or longer, likewise
    max_queries: int  # no segment has more
    max_keys: int
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for indices in (self.query_offsets, self.key_offsets, self.keys):
            if indices.dtype != torch.int32 or indices.dim() != 1 or not indices.is_contiguous():
                raise ValueError("Offsets and keys must be contiguous int32 vectors.")
            if indices.device != self.keys.device:
                raise ValueError("Offsets and keys must be on one device.")
        if self.query_offsets.shape != self.key_offsets.shape or not len(self.key_offsets):
            raise ValueError("query_offsets and key_offsets each need one entry a segment, and one more.")

    @classmethod
    def from_counts(
        cls, keys: Tensor, key_counts: Sequence[int], query_counts: Sequence[int], device: torch.device | str
    ) -> "Segments":
        """Segments that take `key_counts[i]` entries of `keys` and `query_counts[i]` queries in turn."""
        if not all(1 <= queries <= count for queries, count in zip(query_counts, key_counts, strict=True)):
            raise ValueError("A segment needs at least one query, and no more queries than keys.")
        if sum(key_counts) > len(keys):
            raise ValueError(f"The segments have {sum(key_counts)} keys, but only {len(keys)} are given.")
        offsets = [[0, *itertools.accumulate(counts)] for counts in (query_counts, key_counts)]
        query_offsets, key_offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
        keys = keys.to(device, torch.int32).contiguous()
        longest = max(query_counts, default=0), max(key_counts, default=0)
        segments = cls(query_offsets, key_offsets, keys, *longest)
        segments.plans["offsets"] = offsets
        return segments

    def host_offsets(self) -> list[list[int]]:
        """The query and key offsets. It waits for the device once at most, and never after `from_counts`."""
        if "offsets" not in self.plans:
            self.plans["offsets"] = [self.query_offsets.tolist(), self.key_offsets.tolist()]
        offsets: list[list[int]] = self.plans["offsets"]
        return offsets


class Scoring(NamedTuple):
    """The options of `attention`, as its implementations take them."""

    scale: float
    window: int | None
    softcap: float | None

    @property
    def reach(self) -> int:
        """The window as an int32, which is as long as any sequence when there is none."""
        return min(self.window or 2**31, 2**31 - 1)
