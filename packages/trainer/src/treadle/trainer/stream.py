"""`Stream` turns prompts into scored groups. It is the only scheduler."""

import asyncio
import functools
import itertools
import math
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from treadle import algos
from treadle.protocol import DataProto, Sampling
from treadle.trainer.batching import Group, Outcome, join_groups
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import Prompt, PromptOrder

# (group, prompt, samplings, seed, needs) -> its scored episodes
Play = Callable[[int, Prompt, Sequence[Sampling], object, Needs | None], Awaitable[Group]]


@dataclass
class _Flight:
    task: asyncio.Future[Group]
    deadline: int  # the last step that may train on it
    ready: bool = False


class Stream:
    """Keeps the groups of `1 + max_staleness` steps in flight, and takes the oldest that are ready.

    A group's id is the number of its prompt's draw. At staleness 0 groups start in rounds, so that
    nothing depends on which ends first.
    """

    def __init__(self, config: Config, needs: Needs, order: PromptOrder, play: Play) -> None:
        self._config = config
        self._needs = needs
        self._order = order
        self._play = play
        self._size = config.run.prompts_per_step
        self._staleness = config.rollout.max_staleness
        self._end = config.epochs * len(order)
        rollout = config.rollout
        sampling = Sampling(**{field.name: getattr(rollout, field.name) for field in fields(Sampling)})
        self._samplings = [sampling] * rollout.n + [replace(sampling, temperature=0)] * needs.greedy_scores
        self._flying: dict[int, _Flight] = {}  # oldest first
        # How many of those have each deadline, so that an arrival costs the same among any number.
        self._running: Counter[int] = Counter()
        self._ready: Counter[int] = Counter()
        self._arrived: list[int] = []  # ended, and still counted as running
        self._news = asyncio.Event()
        self._drawn = 0
        self._again: list[int] = []  # drawn before, and to be started first
        self._state: dict[str, Any] = {"drawn": 0, "untrained": []}

    @property
    def epoch(self) -> int:
        """That of the last prompt drawn, from 0."""
        return max(self._drawn - 1, 0) // len(self._order)

    def last_step(self, step: int) -> int:
        """When the run ends, if after `step` no group is filtered out."""
        left = max(self._end - self._drawn, 0) + len(self._flying) + len(self._again)
        return math.ceil(min(self._config.run.steps or math.inf, step + left / self._size))

    async def next(self, step: int) -> tuple[DataProto, list[Outcome]]:
        """The batch for `step`, and all episodes that it used up. The sampler has the step's weights."""
        filtered: list[Group] = []
        while True:
            filtered += self._take_arrivals()
            self._start(step, len(filtered))
            if not self._running.total() or (self._ready.total() >= self._size and self._leaves_time(step)):
                break
            self._news.clear()
            await self._news.wait()
        ready = (draw for draw, flight in self._flying.items() if flight.ready)
        flights = [self._flying.pop(draw) for draw in list(itertools.islice(ready, self._size))]
        self._ready -= Counter(flight.deadline for flight in flights)
        self._running = +self._running  # without the counts of zero
        if not self._staleness:  # the prompts of a surplus come again, for the next weights
            self._again, self._flying, self._ready = sorted([*self._flying, *self._again]), {}, Counter()
        self._state = {"drawn": self._drawn, "untrained": sorted([*self._flying, *self._again])}

        groups, n = [flight.task.result() for flight in flights], self._config.rollout.n
        return join_groups(groups), [outcome for group in groups + filtered for outcome in group.outcomes[:n]]

    def state(self) -> dict[str, Any]:
        """As of the last batch: the position in the data, and the untrained prompts before it."""
        return self._state

    def restore(self, state: dict[str, Any]) -> None:
        self._state, self._drawn, self._again = state, state["drawn"], list(state["untrained"])

    async def close(self) -> None:
        tasks = [flight.task for flight in self._flying.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, step: int, filtered: int) -> None:
        steps = min(1 + self._staleness, (self._config.run.steps or sys.maxsize) - step + 1)
        flying = len(self._flying)
        count = steps * self._size - flying
        if not self._staleness:
            # Each round waits for its slowest, so allow for the share that is filtered out.
            count = math.ceil(count * (flying + filtered + 1) / (flying + 1))
        count = min(count, (self._needs.filter_rounds + self._staleness) * self._size - filtered - flying)

        for _ in range(count):
            if self._again:
                draw = self._again.pop(0)
            elif self._drawn < self._end:
                draw, self._drawn = self._drawn, self._drawn + 1
            else:
                return
            playing = self._play(draw, self._order[draw], self._samplings, self._config.run.seed, self._needs)
            flight = self._flying[draw] = _Flight(asyncio.ensure_future(playing), step + self._staleness)
            flight.task.add_done_callback(functools.partial(self._arrive, draw))
            self._running[flight.deadline] += 1

    def _arrive(self, draw: int, task: asyncio.Future[Group]) -> None:
        self._arrived.append(draw)
        if (
            self._staleness
            or len(self._arrived) == self._running.total()
            or task.cancelled()
            or task.exception()
        ):
            self._news.set()

    def _leaves_time(self, step: int) -> bool:
        """Whether later steps can train by its deadline on each group that this step does not take."""
        running = ready = 0
        for deadline in range(step, step + self._staleness + 1):
            running, ready = running + self._running[deadline], ready + self._ready[deadline]
            if running + max(ready - self._size, 0) > (deadline - step) * self._size:
                return False
        return True

    def _take_arrivals(self) -> list[Group]:
        """Marks the groups that have ended as ready, except those that it filters out and returns."""
        for draw in self._arrived:
            self._flying[draw].task.result()  # a failure leaves them all to `close`
        groups = {draw: self._flying[draw].task.result() for draw in sorted(self._arrived)}
        self._arrived.clear()
        varied = self._varied(groups) if self._needs.filter_by else groups
        for draw in groups:
            flight = self._flying[draw] if draw in varied else self._flying.pop(draw)
            flight.ready = draw in varied
            self._running[flight.deadline] -= 1
            self._ready[flight.deadline] += flight.ready
        return [group for draw, group in groups.items() if draw not in varied]

    def _varied(self, groups: dict[int, Group]) -> set[int]:
        """Those in which the entry to filter by is not the same for all."""
        entry, n = self._needs.filter_by or "", self._config.rollout.n
        scored = [
            (draw, o.score[entry]) for draw, group in groups.items() for o in group.outcomes[:n] if o.score
        ]
        draws = torch.tensor([draw for draw, _ in scored], dtype=torch.long)
        return set(draws[algos.group_filter(torch.tensor([value for _, value in scored]), draws)].tolist())
