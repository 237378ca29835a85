"""Generates and scores the episodes of a group, beside a sampler."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.protocol import Sampling
from treadle.rollout import RewardFailure, RewardPool, Sampler, Score, Transcript, single_answer
from treadle.trainer.config import Needs
from treadle.trainer.data import Prompt
from treadle.trainer.tasks import all_of


@dataclass(frozen=True)
class Episode:
    group: int
    prompt: Prompt
    transcript: Transcript
    response: str
    score: Score | None  # None if the reward failed
    failure: str | None


@dataclass(frozen=True)
class Episodes:
    """Each episode is scored as soon as it ends, while the others go on."""

    sampler: Sampler
    rewards: RewardPool
    tokenizer: Any

    async def play(
        self, group: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> list[Episode]:
        required = (*needs.reward_parts, *filter(None, [needs.filter_by])) if needs else ()
        return await all_of(
            self._one(group, prompt, sampling, _hash(seed, group, sample), required)
            for sample, sampling in enumerate(samplings)
        )

    async def _one(
        self, group: int, prompt: Prompt, sampling: Sampling, seed: int, required: Sequence[str]
    ) -> Episode:
        """A score without the `required` entries counts as failed."""
        transcript = await single_answer(self.sampler, prompt.tokens.tolist(), sampling, seed)
        response = self.tokenizer.decode(transcript.response, skip_special_tokens=True)
        try:
            score = await self.rewards.score(
                data_source=prompt.data_source,
                solution_str=response,
                ground_truth=prompt.ground_truth,
                extra_info=prompt.extra_info,
            )
            if missing := [name for name in required if name not in score]:
                raise RewardFailure(f"it gave no finite {missing[0]!r}, which the algorithm reads")
        except RewardFailure as failure:
            return Episode(group, prompt, transcript, response, None, str(failure))
        return Episode(group, prompt, transcript, response, score, None)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
