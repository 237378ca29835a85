"""Generates and scores the episodes of some prompts."""

import asyncio
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.protocol import DataProto, Sampling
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

    async def play(
        self, prompts: Mapping[int, Prompt], n: int, sampling: Sampling, seed: object
    ) -> list[Episode]:
        """`n` episodes for each group's prompt, in the order of `prompts`."""
        tasks = [
            asyncio.create_task(self._one(group, prompt, sampling, _hash(seed, group, sample)))
            for group, prompt in prompts.items()
            for sample in range(n)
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
        return Episode(group, prompt, transcript, response, *await self.scorer.score(prompt, response))


def as_batch(episodes: list[Episode]) -> DataProto:
    """A row for each episode that has a score. The others are in no baseline and no loss."""
    scored = [(episode, episode.score["score"]) for episode in episodes if episode.score]
    transcripts = [episode.transcript for episode, _ in scored]
    return DataProto.from_lists(
        {
            "tokens": [transcript.tokens for transcript in transcripts],
            "loss_mask": [transcript.sampled for transcript in transcripts],
            "rollout_logp": [transcript.logp for transcript in transcripts],
            "version": [transcript.versions for transcript in transcripts],
        },
        {
            "group": [episode.group for episode, _ in scored],
            "reward": [reward for _, reward in scored],
            "data_source": [episode.prompt.data_source for episode, _ in scored],
        },
    )


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
