"""`Stream` turns prompts into scored groups. It is the only scheduler."""

import asyncio
import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from treadle import algos
from treadle.protocol import DataProto
from treadle.trainer.batching import as_batch
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import PromptOrder
from treadle.trainer.episodes import Episode, Episodes


@dataclass(frozen=True)
class _Group:
    episodes: asyncio.Task[list[Episode]]  # the sampled ones, then the greedy one if it is needed
    deadline: int  # the last step that may train on it


class Stream:
    """Keeps the groups of `1 + max_staleness` steps in flight, and takes the oldest that are ready.

    A group's id is the number of its prompt's draw. At staleness 0 groups start in rounds, so that
    nothing depends on which ends first.
    """

    def __init__(self, config: Config, needs: Needs, order: PromptOrder, episodes: Episodes) -> None:
        self._config = config
        self._needs = needs
        self._order = order
        self._episodes = replace(episodes, required=(*needs.reward_parts, *filter(None, [needs.filter_by])))
        self._size = config.run.prompts_per_step
        self._staleness = config.rollout.max_staleness
        self._end = (config.data.epochs or (math.inf if config.run.steps else 1)) * len(order)
        self._flying: dict[int, _Group] = {}  # oldest first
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

    async def next(self, step: int) -> tuple[DataProto, list[Episode]]:
        """The batch for `step`, and all episodes that it used up. The sampler has the step's weights."""
        filtered: list[list[Episode]] = []
        while True:
            filtered += self._remove_uniform()
            self._start(step, len(filtered))
            ready = [draw for draw, group in self._flying.items() if group.episodes.done()][: self._size]
            running = [group.episodes for group in self._flying.values() if not group.episodes.done()]
            if not running or (len(ready) == self._size and self._leaves_time(step, set(ready))):
                break
            until = asyncio.FIRST_COMPLETED if self._staleness else asyncio.FIRST_EXCEPTION
            for task in (await asyncio.wait(running, return_when=until))[0]:
                task.result()
        groups = [self._flying.pop(draw).episodes.result() for draw in ready]
        self._episodes.scorer.end_round(training=True)
        if not self._staleness:  # the prompts of a surplus come again, for the next weights
            self._again, self._flying = sorted([*self._flying, *self._again]), {}
        self._state = {"drawn": self._drawn, "untrained": sorted([*self._flying, *self._again])}

        n = self._config.rollout.n
        greedy = [episode for group in groups for episode in group[n:]]
        batch = as_batch([episode for group in groups for episode in group[:n]], greedy, self._needs)
        return batch, [episode for group in groups + filtered for episode in group[:n]]

    def state(self) -> dict[str, Any]:
        """As of the last batch: the position in the data, and the untrained prompts before it."""
        return self._state

    def restore(self, state: dict[str, Any]) -> None:
        self._state, self._drawn, self._again = state, state["drawn"], list(state["untrained"])

    async def close(self) -> None:
        tasks = [group.episodes for group in self._flying.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, step: int, filtered: int) -> None:
        steps = min(1 + self._staleness, (self._config.run.steps or sys.maxsize) - step + 1)
        flying = len(self._flying)
        count = steps * self._size - flying
        if (
            not self._staleness
        ):  # each round waits for its slowest, so allow for the share that is filtered out
            count = math.ceil(count * (flying + filtered + 1) / (flying + 1))
        count = min(count, (self._needs.filter_rounds + self._staleness) * self._size - filtered - flying)

        rollout = self._config.rollout
        samplings = [rollout] * rollout.n + [replace(rollout, temperature=0)] * self._needs.greedy_scores
        for _ in range(count):
            if self._again:
                draw = self._again.pop(0)
            elif self._drawn < self._end:
                draw, self._drawn = self._drawn, self._drawn + 1
            else:
                return
            playing = self._episodes.play({draw: self._order[draw]}, samplings, self._config.run.seed)
            self._flying[draw] = _Group(asyncio.create_task(playing), step + self._staleness)

    def _leaves_time(self, step: int, taken: set[int]) -> bool:
        """Whether the later steps can still train on every other group by its deadline."""
        others = [group for draw, group in self._flying.items() if draw not in taken]
        return all(step + 1 + place // self._size <= group.deadline for place, group in enumerate(others))

    def _remove_uniform(self) -> list[list[Episode]]:
        """Takes out the finished groups in which the entry to filter by is the same for all."""
        if not (entry := self._needs.filter_by):
            return []
        done = {
            draw: group.episodes.result() for draw, group in self._flying.items() if group.episodes.done()
        }
        sampled = [episode for episodes in done.values() for episode in episodes[: self._config.rollout.n]]
        values = torch.tensor([episode.score[entry] for episode in sampled if episode.score])
        groups = torch.tensor([episode.group for episode in sampled if episode.score], dtype=torch.long)
        varied = set(groups[algos.group_filter(values, groups)].tolist())
        return [self._flying.pop(draw).episodes.result() for draw in done if draw not in varied]
