"""The usual ways in which a run goes wrong, as its metrics show them, and what to change."""

import collections
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

WINDOW = 5  # steps; one bad step is no illness

SAME_REWARDS = "training/zero_variance_groups"


@dataclass
class Finding:
    title: str
    metric: str  # the curve that shows it
    evidence: str  # as of `last`
    advice: str
    first: int
    last: int
    ongoing: bool = True

    def __str__(self) -> str:
        return (
            f"{self.title}: in steps {self.last - WINDOW + 1} to {self.last}, {self.evidence}. {self.advice}"
        )


class Doctor:
    """Give it each step in order. The console and the report both ask it."""

    def __init__(self, config: Mapping[str, Mapping[str, Any]]) -> None:
        self._config = config
        self._recent: collections.deque[Mapping[str, float]] = collections.deque(maxlen=WINDOW)
        self._steps: collections.deque[int] = collections.deque(maxlen=WINDOW)
        self._first_entropy = math.nan
        self.findings: dict[str, Finding] = {}

    def examine(self, step: int, metrics: Mapping[str, float]) -> list[Finding]:
        """The illnesses that the run has now."""
        if "response_length/mean" not in metrics:  # a validation, or a run that samples nothing
            return []
        self._recent.append(metrics)
        self._steps.append(step)
        if len(self._recent) < WINDOW:
            return []
        for finding in self.findings.values():
            finding.ongoing = False
        for title, metric, evidence, advice in self._symptoms():
            first = self.findings[title].first if title in self.findings else self._steps[0]
            self.findings[title] = Finding(title, metric, evidence, advice, first, step)
        return [finding for finding in self.findings.values() if finding.ongoing]

    def _symptoms(self) -> Iterator[tuple[str, str, str, str]]:
        if (same := self._mean(_same_rewards)) >= 0.9 and self._learns_from_contrast():
            score = self._mean("critic/score/mean")
            yield (
                "No reward variance",
                SAME_REWARDS if SAME_REWARDS in self._recent[-1] else "critic/score/mean",
                (
                    f"{same:.0%} of the groups gave all their responses one reward (mean {score:.3g}), "
                    "and such a group teaches nothing"
                ),
                (
                    "If all fail, check reward.function against the samples, or use easier prompts; if all "
                    "succeed, use harder ones. Raising rollout.n or rollout.temperature also helps."
                ),
            )
        if (cut := self._mean("response_length/clip_ratio")) > 0.5:
            agent = "num_turns/mean" in self._recent[-1]
            yield (
                "Most responses are truncated",
                "response_length/clip_ratio",
                f"{cut:.0%} ran out of tokens",
                (
                    f"Raise rollout.max_tokens (now {self._key('rollout.max_tokens')})"
                    f"{', agent.turn_tokens or agent.context_tokens' * agent}, or ask for shorter answers."
                ),
            )
        entropy = self._mean("actor/entropy")
        if math.isnan(self._first_entropy):
            self._first_entropy = entropy
        if entropy < min(0.1, self._first_entropy / 5):
            yield (
                "Entropy has collapsed",
                "actor/entropy",
                f"it was {entropy:.2g}, down from {self._first_entropy:.2g}, so the model no longer explores",
                (
                    f"Unless the task is solved, lower actor.lr (now {self._key('actor.lr')})"
                    f"{' or raise algorithm.entropy_coef' * self._has_advantages}."
                ),
            )
        if (gap := self._mean("training/rollout_probs_diff_mean")) > 0.02:
            yield (
                "The sampler and the trainer disagree",
                "training/rollout_probs_diff_mean",
                f"their probabilities of a sampled token differed by {gap:.2g} on average",
                self._against_mismatch(),
            )

    @property
    def _has_advantages(self) -> bool:
        """Without them a run refuses the keys of `algorithm` and `correction`."""
        return "critic/advantages/max" in self._recent[-1]

    def _learns_from_contrast(self) -> bool:
        """A critic, a teacher or a baseline across groups gives advantages even where rewards are equal."""
        largest = self._mean(lambda metrics: metrics.get("critic/advantages/max", 0))
        return "teacher" not in self._config and (
            largest == 0 or self._key("algorithm.advantage") not in ("gae", "reinforce_plus_plus", "remax")
        )

    def _against_mismatch(self) -> str:
        if self._key("rollout.max_staleness"):
            return f"Lower rollout.max_staleness (now {self._key('rollout.max_staleness')}) or actor.lr."
        ways = [
            "correction.weights=token" * (self._has_advantages and not self._key("correction.weights")),
            "model.dtype=float32" * (self._key("model.dtype") != "float32"),
            "rollout.router_replay=true for a mixture of experts" * (not self._key("rollout.router_replay")),
        ]
        return f"Set {', or '.join(filter(None, ways)) or 'a lower actor.lr'}."

    def _key(self, key: str) -> Any:
        section, name = key.split(".")
        return self._config.get(section, {}).get(name)

    def _mean(self, figure: str | Callable[[Mapping[str, float]], float]) -> float:
        """Over the window. Where a step lacks the figure it is NaN, which passes no threshold."""
        return statistics.fmean(
            metrics.get(figure, math.nan) if isinstance(figure, str) else figure(metrics)
            for metrics in self._recent
        )


def _same_rewards(metrics: Mapping[str, float]) -> float:
    """Without the figure for groups, as with groups of one, the whole step counts as one."""
    whole_step = metrics.get("critic/score/min", math.nan) == metrics.get("critic/score/max")
    return metrics.get(SAME_REWARDS, whole_step)
