"""`Stream` turns prompts into scored groups. It is the only scheduler."""

import math
from dataclasses import replace
from typing import Any

import torch

from treadle import algos
from treadle.protocol import DataProto
from treadle.trainer.batching import as_batch
from treadle.trainer.cluster import EngineHandle
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import PromptOrder
from treadle.trainer.episodes import Episode, Episodes


class Stream:
    """A step's episodes all come from the latest weights, in the order of their prompts.

    A group's id is the number of its prompt's draw.
    """

    def __init__(self, config: Config, needs: Needs, order: PromptOrder, episodes: Episodes) -> None:
        self._config = config
        self._needs = needs
        self._order = order
        self._episodes = replace(episodes, required=(*needs.reward_parts, *filter(None, [needs.filter_by])))
        epochs = config.data.epochs or (math.inf if config.run.steps else 1)
        self._end = epochs * len(order)
        self._drawn = 0

    @property
    def epoch(self) -> int:
        """That of the last prompt drawn, from 0."""
        return max(self._drawn - 1, 0) // len(self._order)

    def last_step(self, step: int) -> int:
        """When the run ends, if from `step` on no group is filtered out."""
        left = max(self._end - self._drawn, 0) / self._config.run.prompts_per_step
        return math.ceil(min(self._config.run.steps or math.inf, step + left))

    async def next(self) -> tuple[DataProto, list[Episode]]:
        """The batch to train on, and all episodes of the prompts that it used up."""
        wanted, first = self._config.run.prompts_per_step, self._drawn
        end = min(first + wanted * (self._needs.filter_rounds if self._needs.filter_by else 1), self._end)
        played: list[Episode] = []
        greedy: list[Episode] = []
        kept: list[int] = []
        while len(kept) < wanted and self._drawn < end:
            # As many as the share that was kept so far suggests, since each round waits for its slowest.
            count = math.ceil((wanted - len(kept)) * (self._drawn - first + 1) / (len(kept) + 1))
            draws = range(self._drawn, int(min(self._drawn + count, end)))
            sampled, baselines = await self._play(draws)
            played, greedy, self._drawn = played + sampled, greedy + baselines, draws.stop
            kept += _varied_groups(sampled, self._needs.filter_by) if self._needs.filter_by else draws
        self._episodes.scorer.end_round(training=True)
        if len(kept) > wanted:  # the prompts of the surplus come again, for the next weights
            kept, self._drawn = kept[:wanted], kept[wanted]
        chosen = set(kept)
        batch = as_batch([episode for episode in played if episode.group in chosen], greedy, self._needs)
        return batch, [episode for episode in played if episode.group < self._drawn]

    async def publish(self, actor: EngineHandle, version: int) -> None:
        await actor.send_to(self._episodes.sampler, version)

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]

    async def _play(self, draws: range) -> tuple[list[Episode], list[Episode]]:
        """The sampled episodes, and if they are needed the greedy ones."""
        rollout = self._config.rollout
        samplings = [rollout] * rollout.n + [replace(rollout, temperature=0)] * self._needs.greedy_scores
        prompts = {draw: self._order[draw] for draw in draws}
        episodes = await self._episodes.play(prompts, samplings, self._config.run.seed)
        sampled = [episode for index, episode in enumerate(episodes) if index % len(samplings) < rollout.n]
        return sampled, episodes[rollout.n :: len(samplings)] if self._needs.greedy_scores else []


def _varied_groups(episodes: list[Episode], entry: str) -> list[int]:
    values = torch.tensor([episode.score[entry] for episode in episodes if episode.score])
    groups = torch.tensor([episode.group for episode in episodes if episode.score], dtype=torch.long)
    return groups[algos.group_filter(values, groups)].unique().tolist()
