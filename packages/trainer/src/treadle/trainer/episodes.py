"""Generates and scores the episodes of some prompts."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.protocol import Sampling
from treadle.rollout import Sampler, Score, Transcript, single_answer
from treadle.trainer.data import Prompt
from treadle.trainer.scoring import Scorer


@dataclass(frozen=True)
class Episode:
    group: int
    prompt: Prompt
    transcript: Transcript
    response: str
    score: Score | None  # None if the reward failed
    failure: str | None

    def as_sample(self, tokenizer: Any) -> dict[str, Any]:
        """What `samples/` records."""
        figures = dict(self.score or {})
        return {
            "group": self.group,
            "row": self.prompt.place,
            "data_source": self.prompt.data_source,
            "prompt": tokenizer.decode(self.prompt.tokens.tolist()),
            "response": self.response,
            "ground_truth": self.prompt.ground_truth,
            "reward": figures.pop("score", None),
            "figures": figures,
            "failure": self.failure,
            "stop_reason": self.transcript.stop_reason,
        }


@dataclass(frozen=True)
class Episodes:
    """Each episode is scored as soon as it ends, while the others go on."""

    sampler: Sampler
    scorer: Scorer
    tokenizer: Any
    required: tuple[str, ...] = ()  # entries without which a score counts as failed

    async def play(
        self, prompts: Mapping[int, Prompt], samplings: Sequence[Sampling], seed: object
    ) -> list[Episode]:
        """For each group's prompt in turn, an episode for each of `samplings`."""
        tasks = [
            asyncio.create_task(self._one(group, prompt, sampling, _hash(seed, group, sample)))
            for group, prompt in prompts.items()
            for sample, sampling in enumerate(samplings)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _one(self, group: int, prompt: Prompt, sampling: Sampling, seed: int) -> Episode:
        transcript = await single_answer(self.sampler, prompt.tokens.tolist(), sampling, seed)
        response = self.tokenizer.decode(transcript.response, skip_special_tokens=True)
        return Episode(
            group, prompt, transcript, response, *await self.scorer.score(prompt, response, self.required)
        )


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
