"""What `samples/` records of some episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.protocol import DataProto
from treadle.trainer.batching import Outcome, PackedRow

Decode = Callable[[list[int]], str]
Sample = dict[str, Any]


def plain_samples(episodes: Sequence[Outcome], decode: Decode) -> list[Sample]:
    prompts = {episode.group: episode.prompt.tokens for episode in episodes}
    texts = {group: decode(tokens.tolist()) for group, tokens in prompts.items()}
    return [episode.as_sample(texts[episode.group]) for episode in episodes]


def trained_samples(
    episodes: Sequence[Outcome], batch: DataProto, count: int, decode: Decode
) -> list[Sample]:
    """`count` of a step's episodes, with their advantages and their tokens. Those in `batch` come first."""
    groups = set(batch["groups"].tolist()) if len(batch) else set()
    chosen = sorted(episodes, key=lambda episode: (episode.group not in groups, not episode.rows))[:count]
    waiting = {group: _episodes_of(batch, group) for group in groups & {each.group for each in chosen}}
    samples = plain_samples(chosen, decode)
    fields = {name: batch.flat(name).numpy() for name in ("advantages", "loss_mask") if name in batch}
    for episode, sample in zip(chosen, samples, strict=True):
        # A group's episodes are in the batch in their order, except those without a score.
        rows = waiting[episode.group].pop(0) if episode.score and episode.group in groups else []
        advantages = [fields["advantages"][row] for row in rows if "advantages" in fields]
        if advantages:
            masks = [fields["loss_mask"][row] for row in rows]
            sample["advantage"] = _mean(np.concatenate(advantages)[np.concatenate(masks)])
        if episode.rows:
            sample["rows"] = [
                _as_spans(row, bool(rows), advantages[index] if advantages else None, decode)
                for index, row in enumerate(episode.rows)
            ]
    return samples


def _episodes_of(batch: DataProto, group: int) -> list[list[slice]]:
    """For each of the group's episodes, where its rows lie in a flat field."""
    rows, offsets, episodes = defaultdict(list), batch.offsets.numpy(), batch["episodes"].numpy()
    for row in np.flatnonzero(batch["groups"].numpy() == group).tolist():
        rows[episodes[row]].append(slice(offsets[row], offsets[row + 1]))
    return list(rows.values())


def _as_spans(row: PackedRow, in_batch: bool, advantages: np.ndarray | None, decode: Decode) -> Sample:
    spans = []
    for place, tokens, sampled in row.spans():
        span = {"text": decode(tokens), "tokens": len(tokens), "trained": sampled and in_batch}
        spans.append(
            span | ({"advantage": _mean(advantages[place])} if sampled and advantages is not None else {})
        )
    return {"after_prompt": row.start > 0, "spans": spans}


def _mean(values: np.ndarray) -> float | None:
    return float(f"{values.mean():.6g}") if values.size else None
