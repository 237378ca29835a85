"""`Stream` turns prompts into scored groups. It is the only scheduler."""

import math
from typing import Any

from treadle.trainer.cluster import EngineHandle
from treadle.trainer.config import Config
from treadle.trainer.data import PromptOrder
from treadle.trainer.episodes import Episode, Episodes


class Stream:
    """A step's episodes all come from the latest weights, in the order of their prompts."""

    def __init__(self, config: Config, order: PromptOrder, episodes: Episodes) -> None:
        self._config = config
        self._order = order
        self._episodes = episodes
        epochs = config.data.epochs or (math.inf if config.run.steps else 1)
        self._end = epochs * len(order)
        self._drawn = 0

    @property
    def epoch(self) -> int:
        """That of the last prompt drawn, from 0."""
        return max(self._drawn - 1, 0) // len(self._order)

    def steps_left(self) -> float:
        """Until the data runs out, which may be never."""
        steps = max(self._end - self._drawn, 0) / self._config.run.prompts_per_step
        return math.ceil(steps) if math.isfinite(steps) else steps

    async def next(self) -> list[Episode]:
        draws = range(self._drawn, int(min(self._drawn + self._config.run.prompts_per_step, self._end)))
        rollout = self._config.rollout
        prompts = {draw: self._order[draw] for draw in draws}
        episodes = await self._episodes.play(prompts, rollout.n, rollout, self._config.run.seed)
        self._episodes.scorer.end_round(training=True)
        self._drawn = draws.stop
        return episodes

    async def publish(self, actor: EngineHandle, version: int) -> None:
        await actor.send_to(self._episodes.sampler, version)

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
