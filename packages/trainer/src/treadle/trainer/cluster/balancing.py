"""Shares a batch's rows out among ranks."""

import heapq

import numpy as np

from treadle.protocol import DataProto

_SLACK = 1.05  # how far over an equal share a rank may go, to keep a group whole


def balanced_rows(batch: DataProto, ranks: int, unit: int = 1) -> list[np.ndarray]:
    """The rows of each rank, so that all compute about as many tokens. `unit` rows in turn are never parted.

    A group's prompt is computed once on each rank that has some of its rows. So groups are placed
    whole, the largest first, and only one that would overfill its rank goes on in the next.
    """
    if ranks == 1:
        return [np.arange(len(batch))]
    groups = np.asarray(batch["groups"]) if "groups" in batch else np.arange(len(batch))
    prompts = np.asarray(batch["prompt_lengths"]) if "prompt_lengths" in batch else np.zeros(len(batch), int)
    own, prompts = (batch.lengths.numpy() - prompts).reshape(-1, unit).sum(1), prompts[::unit]
    _, first, group = np.unique(groups[::unit], return_index=True, return_inverse=True)
    costs = prompts[first] + np.bincount(group, own, len(first))
    members = _split(group, len(first))
    limit = _SLACK * costs.sum() / ranks

    loads = [(0.0, rank) for rank in range(ranks)]  # a heap
    owners = np.zeros(len(own), int)
    for index in np.argsort(-costs, kind="stable").tolist():
        rows, (load, rank) = members[index], loads[0]
        if load + costs[index] <= limit:
            owners[rows] = rank
            _swap(loads, (load + costs[index], rank))
            continue
        load += prompts[rows[0]]
        for place, row in enumerate(rows[np.argsort(-own[rows], kind="stable")].tolist()):
            if place and load + own[row] > limit:
                full, (load, rank) = rank, _swap(loads, (load, rank))
                load += prompts[row] * (rank != full)
            owners[row], load = rank, load + own[row]
        _swap(loads, (load, rank))
    return _split(owners.repeat(unit), ranks)


def _swap(loads: list[tuple[float, int]], changed: tuple[float, int]) -> tuple[float, int]:
    """Records the new load of the rank that had the least, and returns the one that now has."""
    heapq.heapreplace(loads, changed)
    return loads[0]


def _split(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """The places of each label from 0 to `count`."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=count).cumsum()[:-1])
