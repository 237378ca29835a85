"""Turns scored episodes into a batch, and into what the controller keeps of them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.protocol import DataProto, UserError
from treadle.rollout import Score, Transcript
from treadle.trainer.config import Needs
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode


class PackedRow(NamedTuple):
    """A row's tokens, with who wrote each, in a form that is quick to send."""

    start: int  # the prompt's tokens are left out, if the row begins with them
    tokens: bytes  # int32; one that was not sampled has its bits flipped, which makes it negative

    @classmethod
    def of(cls, row: Transcript, prompt: np.ndarray) -> "PackedRow":
        tokens = np.array(row.tokens, np.int32)
        start = len(prompt) if np.array_equal(tokens[: len(prompt)], prompt) else 0
        return cls(start, np.where(row.sampled, tokens, ~tokens)[start:].tobytes())

    def spans(self) -> Iterator[tuple[slice, list[int], bool]]:
        """Each stretch that one side wrote: its place in the row, its tokens, and whether it was sampled."""
        tokens = np.frombuffer(self.tokens, np.int32)
        edges = [0, *(np.flatnonzero(np.diff(tokens >= 0)) + 1).tolist(), len(tokens)]
        for begin, end in itertools.pairwise(edges if len(tokens) else ()):
            part, sampled = tokens[begin:end], bool(tokens[begin] >= 0)
            yield slice(self.start + begin, self.start + end), (part if sampled else ~part).tolist(), sampled


class Outcome(NamedTuple):
    """An episode without its tokens."""

    group: int
    prompt: Prompt
    response: str
    score: Score | None  # None if the episode or its reward failed
    failure: str | None
    stop_reason: str
    response_length: int
    version: int | None  # of the weights that chose its first token
    counts: dict[str, int]  # of an agent's turns and calls
    messages: str  # an agent's conversation as JSON, which costs the controller nothing to receive
    rows: tuple[PackedRow, ...] = ()  # only of the few groups that samples/ may record

    @classmethod
    def of(cls, episode: Episode, *, with_rows: bool = False) -> "Outcome":
        prompt = replace(episode.prompt, images=()) if episode.prompt.images else episode.prompt
        return cls(
            *(episode.group, prompt, episode.response, episode.score, episode.failure),
            episode.stop_reason,
            sum(len(row.response) for row in episode.rows),
            next((version for row in episode.rows for version in row.versions if version >= 0), None),
            episode.counts,
            json.dumps(episode.messages, default=str) if episode.messages else "",
            tuple(PackedRow.of(row, prompt.tokens) for row in episode.rows) if with_rows else (),
        )

    def as_sample(self, prompt: str) -> dict[str, Any]:
        """What `samples/` records, given the text of the prompt's tokens."""
        figures, messages = dict(self.score or {}), json.loads(self.messages or "[]")
        given = list(self.prompt.messages)
        start = len(given) if messages[: len(given)] == given else 0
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
            **({"messages": messages, "prompt_messages": start} if messages else {}),
        }


class Group(NamedTuple):
    batch: DataProto  # the rows to train on
    outcomes: list[Outcome]  # of the sampled episodes, then of the greedy one if it is needed


def as_group(episodes: list[Episode], needs: Needs | None) -> Group:
    """Without `needs` the episodes are not for training, and the batch is empty."""
    sampled = len(episodes) - needs.greedy_scores if needs else 0
    batch = as_batch(episodes[:sampled], episodes[sampled:], needs or Needs())
    with_rows = bool(needs and needs.transcripts)
    return Group(batch, [Outcome.of(episode, with_rows=with_rows) for episode in episodes])


def join_groups(groups: Sequence[Group]) -> DataProto:
    """One batch, with its episodes numbered from 0."""
    batch = DataProto.concat([group.batch for group in groups] or [as_batch([], [], Needs())])
    if len(batch):
        pairs = torch.stack([batch["groups"], batch["episodes"]])
        batch["episodes"] = torch.nn.functional.pad(pairs.diff().any(0).cumsum(0), (1, 0))
    return batch


def as_batch(episodes: list[Episode], greedy: list[Episode], needs: Needs) -> DataProto:
    """The rows of each episode that has its scores. The others are in no baseline and no loss.

    The rows of an episode are neighbours, and the last has its score.
    """
    baselines = {episode.group: episode.score["score"] for episode in greedy if episode.score}
    episodes = [e for e in episodes if e.score and (e.group in baselines or not needs.greedy_scores)]
    transcripts = [row for episode in episodes for row in episode.rows]
    numbers = [number for number, episode in enumerate(episodes) for _ in episode.rows]
    owners = [episodes[number] for number in numbers]
    scores = [e.score or {} if row is e.rows[-1] else {} for e, row in zip(owners, transcripts, strict=True)]
    tokens: dict[str, list] = {
        "tokens": [transcript.tokens for transcript in transcripts],
        "loss_mask": [transcript.sampled for transcript in transcripts],
        "rollout_logp": [transcript.logp for transcript in transcripts],
        "version": [transcript.versions for transcript in transcripts],
    }
    rows: dict[str, list] = {
        "groups": [episode.group for episode in owners],
        "episodes": numbers,
        "prompt_lengths": [len(row.tokens) - len(row.response) for row in transcripts],
        "scores": [score.get("score", 0.0) for score in scores],
        "data_source": [episode.prompt.data_source for episode in owners],
    }
    rows |= {f"column/{name}": [episode.prompt.columns[name] for episode in owners] for name in needs.columns}
    if needs.images:
        rows["images"] = [tuple(transcript.images) for transcript in transcripts]
    if needs.greedy_scores:
        rows["greedy_scores"] = [baselines[episode.group] for episode in owners]
    if needs.turns:
        turns = [_turns(episode) for episode in episodes]
        tokens |= {
            "turns": [row for numbers, _ in turns for row in numbers],
            "turn_rewards": [row for _, rewards in turns for row in rewards],
        }
    if needs.routes:
        tokens["routes"] = [_routes(transcript) for transcript in transcripts]
    batch = DataProto.from_lists(tokens, rows)
    if needs.reward_parts:
        parts = [[score.get(name, 0.0) for name in needs.reward_parts] for score in scores]
        batch["reward_components"] = torch.tensor(parts)
    return batch


def _routes(row: Transcript) -> np.ndarray:
    """The last tokens, which no sampler has read, get -1."""
    if row.routes is None:
        raise ValueError("the sampler gave no routes for a row")
    return np.pad(row.routes, ((0, len(row.tokens) - len(row.routes)), (0, 0), (0, 0)), constant_values=-1)


def _turns(episode: Episode) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each row, the number of each token's turn, and on each turn's last token its reward.

    A reward without a list of `turn_rewards` gives its score to the last turn.
    """
    sampled = np.concatenate([row.sampled for row in episode.rows], dtype=np.int8)
    edges = np.diff(sampled, prepend=0, append=0)
    ends, score = np.flatnonzero(edges < 0) - 1, episode.score or {}
    count = sum(name.startswith("turn_rewards/") for name in score)
    given = [score[name] for turn in range(count) if (name := f"turn_rewards/{turn}") in score]
    if count and len(given) != len(ends):
        raise UserError(
            f"{episode.prompt.place}: the reward gave {len(given)} turn_rewards for {len(ends)} turns."
        )
    # An agent may return to an earlier row, so the rows need not have their turns in order.
    order = np.argsort([turn for row in episode.rows for turn in row.turns] or np.arange(len(ends)))
    ends, numbers = ends[order], order.argsort()[(np.cumsum(edges[:-1] > 0) - 1).clip(min=0)]
    rewards = np.zeros(len(sampled), np.float32)
    rewards[ends if given else ends[-1:]] = given or score["score"]
    starts = np.cumsum([len(row.tokens) for row in episode.rows])[:-1]
    return np.split(numbers, starts), np.split(rewards, starts)
