"""What a run does when its reward or its agent fails."""

from collections.abc import Callable, Sequence

from treadle.protocol import UserError
from treadle.trainer.batching import Outcome

_FAILURES_WITHOUT_SUCCESS = 32
_BAD_STEPS = 3


class RewardWatch:
    """A failed call gives no score. The run stops if no call has ever worked, or most keep failing."""

    def __init__(self, warn: Callable[[str], None], *, agent: bool = False, worked: bool = False) -> None:
        self._agent = agent
        self._warn = warn
        self._worked = worked  # before a resume
        self._calls = self._failures = self._bad_steps = 0
        self._last_failure = ""

    def note(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self._calls += 1
            if outcome.score is not None:
                self._worked = True
                continue
            self._failures += 1
            self._last_failure = f"{outcome.prompt.place}: {outcome.failure}"
            if self._failures == 1:
                what = "An episode failed, so it" if self._agent else "A reward failed, so its response"
                self._warn(f"{what} is left out. {self._last_failure}")
            if not self._worked and self._failures >= _FAILURES_WITHOUT_SUCCESS:
                raise self._stop(f"its first {self._failures} calls all failed")

    def end_round(self, *, training: bool) -> None:
        """Judges the calls of one step or one validation."""
        if not self._worked:
            raise self._stop(f"its first {self._failures} calls all failed")
        if training:
            self._bad_steps = self._bad_steps + 1 if 2 * self._failures > self._calls else 0
        if self._bad_steps >= _BAD_STEPS:
            raise self._stop(f"most calls have failed for {self._bad_steps} steps in a row")
        self._calls = self._failures = 0

    def _stop(self, what: str) -> UserError:
        return UserError(
            f"{'agent or ' * self._agent}reward.function: {what}. The last failure:\n{self._last_failure}"
        )
