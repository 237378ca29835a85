"""The figures of a step, under verl's names."""

import contextlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from treadle.protocol import Metrics
from treadle.trainer.batching import Outcome
from treadle.trainer.report.illnesses import SAME_REWARDS


class StepMetrics:
    """Collects one step's figures. Those logged several times are averaged; times and counts add up."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._alone = False

    def log(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[name].append(value)

    @contextlib.contextmanager
    def timing(self, phase: str, *, alone: bool = False) -> Iterator[None]:
        """With `alone`, the phases inside it are not timed."""
        start, timed = time.perf_counter(), not self._alone
        self._alone |= alone
        yield
        self._alone = not timed
        if timed:
            self.log({f"timing_s/{phase}": time.perf_counter() - start})

    def take(self) -> Metrics:
        values, self._values = self._values, defaultdict(list)
        summed = [
            name for name in values if name.startswith("timing_s/") or name.endswith("/skipped_updates")
        ]
        return {name: sum(found) / (1 if name in summed else len(found)) for name, found in values.items()}


def training_metrics(episodes: Sequence[Outcome], trained: int, version: int, seconds: float) -> Metrics:
    """`version` is that of the weights which the step began with."""
    oldest = [version if episode.version is None else episode.version for episode in episodes]
    responses = [episode.response_length for episode in episodes]
    prompts = [len(episode.prompt.tokens) for episode in episodes]
    figures = _figures(episodes)
    return {
        **spread("critic/score", figures.pop("score", [])),
        **{f"reward/{name}/mean": statistics.fmean(values) for name, values in figures.items()},
        **_same_rewards(episodes),
        **spread("training/staleness", [version - first for first in oldest]),
        "training/responses": trained,
        "reward/failures": sum(episode.score is None for episode in episodes),
        **spread("response_length", responses),
        "response_length/clip_ratio": statistics.fmean(
            e.stop_reason in ("length", "context") for e in episodes
        ),
        **spread("prompt_length", prompts),
        **_agent_metrics(episodes),
        "timing_s/step": seconds,
        "perf/total_num_tokens": sum(prompts) + sum(responses),
        "perf/throughput": (sum(prompts) + sum(responses)) / seconds,
        "perf/response_tokens_per_s": sum(responses) / seconds,
    }


def validation_metrics(episodes: Sequence[Outcome], n: int) -> Metrics:
    by_source = defaultdict(list)
    for episode in episodes:
        by_source[episode.prompt.data_source].append(episode)
    metrics: Metrics = {}
    for source, part in by_source.items():
        for name, values in _figures(part).items():
            key = f"val-core/{source}/reward" if name == "score" else f"val-aux/{source}/{name}"
            metrics[f"{key}/mean@{n}"] = statistics.fmean(values)
        metrics[f"val-aux/{source}/response_length/mean"] = statistics.fmean(e.response_length for e in part)
        metrics[f"val-aux/{source}/reward/failures"] = sum(episode.score is None for episode in part)
    return metrics


def _same_rewards(episodes: Sequence[Outcome]) -> Metrics:
    """The share of groups whose responses all got one score, among those with several."""
    groups = defaultdict(list)
    for episode in episodes:
        if episode.score:
            groups[episode.group].append(episode.score["score"])
    same = [min(scores) == max(scores) for scores in groups.values() if len(scores) > 1]
    return {SAME_REWARDS: statistics.fmean(same)} if same else {}


def _agent_metrics(episodes: Sequence[Outcome]) -> Metrics:
    if not (names := episodes[0].counts):
        return {}
    reasons = Counter(episode.stop_reason for episode in episodes)
    metrics = {f"stop_reason/{reason}": count / len(episodes) for reason, count in reasons.items()}
    for name in names:
        metrics |= spread(f"num_{name}", [episode.counts[name] for episode in episodes])
    return metrics


def _figures(episodes: Sequence[Outcome]) -> dict[str, list[float]]:
    """Each entry of the scores, over the episodes that have it."""
    figures = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.score or {}).items():
            figures[name].append(value)
    return figures


def spread(name: str, values: ArrayLike) -> Metrics:
    array = np.asarray(values)
    reductions = ("mean", "min", "max") if array.size else ()
    return {f"{name}/{reduction}": float(getattr(array, reduction)()) for reduction in reductions}
