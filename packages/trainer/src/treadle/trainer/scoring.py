"""What a run does when its reward fails."""

from collections.abc import Callable, Sequence

from treadle.protocol import UserError
from treadle.rollout import RewardFailure, RewardPool, Score
from treadle.trainer.data import Prompt

_FAILURES_WITHOUT_SUCCESS = 32
_BAD_STEPS = 3


class Scorer:
    """A failed call gives no score. The run stops if no call has ever worked, or most keep failing."""

    def __init__(self, pool: RewardPool, warn: Callable[[str], None]) -> None:
        self._pool = pool
        self._warn = warn
        self._worked = False
        self._calls = self._failures = self._bad_steps = 0
        self._last_failure = ""

    async def score(
        self, prompt: Prompt, response: str, required: Sequence[str]
    ) -> tuple[Score | None, str | None]:
        """The score, which has the `required` entries, or else why there is none."""
        self._calls += 1
        try:
            score = await self._pool.score(
                data_source=prompt.data_source,
                solution_str=response,
                ground_truth=prompt.ground_truth,
                extra_info=prompt.extra_info,
            )
            if missing := [name for name in required if name not in score]:
                raise RewardFailure(f"it gave no finite {missing[0]!r}, which the algorithm reads")
        except RewardFailure as failure:
            self._failures += 1
            self._last_failure = f"{prompt.place}: {failure}"
            if self._failures == 1:
                self._warn(f"A reward failed, so its response is left out. {self._last_failure}")
            if not self._worked and self._failures >= _FAILURES_WITHOUT_SUCCESS:
                raise self._stop(f"its first {self._failures} calls all failed") from None
            return None, str(failure)
        self._worked = True
        return score, None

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
        return UserError(f"reward.function: {what}. The last failure:\n{self._last_failure}")
