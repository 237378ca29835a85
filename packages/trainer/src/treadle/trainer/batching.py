"""Turns scored episodes into a batch, and into what the controller keeps of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.protocol import DataProto, StopReason, UserError
from treadle.rollout import Score
from treadle.trainer.config import Needs
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode


class Outcome(NamedTuple):
    """An episode without its tokens."""

    group: int
    prompt: Prompt
    response: str
    score: Score | None  # None if the reward failed
    failure: str | None
    stop_reason: StopReason | None
    response_length: int
    version: int | None  # of the weights that chose its first token

    @classmethod
    def of(cls, episode: Episode) -> "Outcome":
        transcript = episode.transcript
        return cls(
            *(episode.group, episode.prompt, episode.response, episode.score, episode.failure),
            transcript.stop_reason,
            len(transcript.response),
            next((version for version in transcript.versions if version >= 0), None),
        )

    def as_sample(self, prompt: str) -> dict[str, Any]:
        """What `samples/` records, given the text of the prompt's tokens."""
        figures = dict(self.score or {})
        return {
            "group": self.group,
            "row": self.prompt.place,
            "data_source": self.prompt.data_source,
            "prompt": prompt,
            "response": self.response,
            "ground_truth": self.prompt.ground_truth,
            "reward": figures.pop("score", None),
            "figures": figures,
            "failure": self.failure,
            "stop_reason": self.stop_reason,
        }


class Group(NamedTuple):
    batch: DataProto  # the rows to train on
    outcomes: list[Outcome]  # of the sampled episodes, then of the greedy one if it is needed


def as_group(episodes: list[Episode], needs: Needs | None) -> Group:
    """Without `needs` the episodes are not for training, and the batch is empty."""
    sampled = len(episodes) - needs.greedy_scores if needs else 0
    batch = as_batch(episodes[:sampled], episodes[sampled:], needs or Needs())
    return Group(batch, list(map(Outcome.of, episodes)))


def join_groups(groups: Sequence[Group]) -> DataProto:
    """One batch, with its episodes numbered from 0."""
    batch = DataProto.concat([group.batch for group in groups] or [as_batch([], [], Needs())])
    if len(batch):
        pairs = torch.stack([batch["groups"], batch["episodes"]])
        batch["episodes"] = torch.nn.functional.pad(pairs.diff().any(0).cumsum(0), (1, 0))
    return batch


def as_batch(episodes: list[Episode], greedy: list[Episode], needs: Needs) -> DataProto:
    """A row for each episode that has its scores. The others are in no baseline and no loss."""
    baselines = {episode.group: episode.score["score"] for episode in greedy if episode.score}
    episodes = [e for e in episodes if e.score and (e.group in baselines or not needs.greedy_scores)]
    scores = [episode.score for episode in episodes if episode.score]
    transcripts = [episode.transcript for episode in episodes]
    tokens: dict[str, list] = {
        "tokens": [transcript.tokens for transcript in transcripts],
        "loss_mask": [transcript.sampled for transcript in transcripts],
        "rollout_logp": [transcript.logp for transcript in transcripts],
        "version": [transcript.versions for transcript in transcripts],
    }
    rows: dict[str, list] = {
        "groups": [episode.group for episode in episodes],
        "episodes": list(range(len(episodes))),
        "prompt_lengths": [len(episode.prompt.tokens) for episode in episodes],
        "scores": [score["score"] for score in scores],
        "data_source": [episode.prompt.data_source for episode in episodes],
    }
    rows |= {
        f"column/{name}": [episode.prompt.columns[name] for episode in episodes] for name in needs.columns
    }
    if needs.greedy_scores:
        rows["greedy_scores"] = [baselines[episode.group] for episode in episodes]
    if needs.turns:
        turns = [_turns(episode) for episode in episodes]
        tokens |= {
            "turns": [numbers for numbers, _ in turns],
            "turn_rewards": [rewards for _, rewards in turns],
        }
    batch = DataProto.from_lists(tokens, rows)
    if needs.reward_parts:
        parts = [[score[name] for name in needs.reward_parts] for score in scores]
        batch["reward_components"] = torch.tensor(parts)
    return batch


def _turns(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    """The number of each token's turn, and on each turn's last token its reward.

    A reward without a list of `turn_rewards` gives its score to the last turn.
    """
    edges = np.diff(np.array(episode.transcript.sampled, np.int8), prepend=0, append=0)
    ends, score = np.flatnonzero(edges < 0) - 1, episode.score or {}
    given = [value for name, value in score.items() if name.startswith("turn_rewards/")]
    if given and len(given) != len(ends):
        raise UserError(
            f"{episode.prompt.place}: the reward gave {len(given)} turn_rewards for {len(ends)} turns."
        )
    rewards = np.zeros(len(edges) - 1, np.float32)
    rewards[ends if given else ends[-1:]] = given or score["score"]
    return (np.cumsum(edges[:-1] > 0) - 1).clip(min=0), rewards
