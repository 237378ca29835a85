"""Chooses the tokens of the next forward pass. It touches no tensors."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.rollout.job import Job
from treadle.rollout.native.slots import SCRATCH, SlotTree

# A job joins only if each running one can then still grow by this many tokens.
_HEADROOM = 16


@dataclass
class Pass:
    """One flat row of tokens, in which each job has a segment."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)  # the slot for each token's key and value
    counts: list[int] = field(default_factory=list)  # the tokens of each segment
    paths: list["array[int]"] = field(default_factory=list)  # the slots that each segment attends to
    ready: list[Job] = field(default_factory=list)  # the jobs that get a new token
    lasts: list[int] = field(default_factory=list)  # where in `tokens` each of those ends


class Scheduler:
    """First come, first served. When the cache is full the newest job gives way, and is redone later."""

    def __init__(self, cache_tokens: int, pass_tokens: int) -> None:
        self._tree = SlotTree(cache_tokens)
        self._pass_tokens = pass_tokens
        self._paths: dict[Job, array[int]] = {}  # the running jobs, oldest first

    def plan(self, jobs: Sequence[Job]) -> Pass:
        """The next pass for the unfinished `jobs`, oldest first. It must be run before the next call."""
        unfinished = set(jobs)
        for job in [job for job in self._paths if job not in unfinished]:
            self._tree.release(self._paths.pop(job))
        plan = Pass()
        for job in jobs:
            room = self._pass_tokens - len(plan.tokens)
            if not room or not (job in self._paths or self._admit(job)):
                break
            count = min(len(job.tokens) - len(self._paths[job]), room)
            if not self._make_room(job, count):
                break
            self._add(plan, job, count)
        return plan

    def _admit(self, job: Job) -> bool:
        # The last token is always computed, for its logits.
        path = array("i", self._tree.match(job.tokens[:-1]))
        if self._paths and self._tree.free < len(job.tokens) - len(path) + _HEADROOM * len(self._paths):
            self._tree.release(path)
            return False
        self._paths[job] = path
        return True

    def _make_room(self, job: Job, count: int) -> bool:
        while self._tree.free < count:
            newest, path = self._paths.popitem()
            self._tree.release(path)
            if newest is job:
                return False
        return True

    def _add(self, plan: Pass, job: Job, count: int) -> None:
        path = self._paths[job]
        start = len(path)
        for token in job.tokens[start : start + count]:
            slot, new = self._tree.extend(path[-1] if path else SCRATCH, token)
            plan.tokens.append(token)
            plan.positions.append(len(path))
            plan.writes.append(slot if new else SCRATCH)
            path.append(slot)
        plan.counts.append(count)
        plan.paths.append(path)
        if len(path) == len(job.tokens):
            plan.ready.append(job)
            plan.lasts.append(len(plan.tokens) - 1)
