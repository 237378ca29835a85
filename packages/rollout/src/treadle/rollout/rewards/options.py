"""What scores a response, and what it means to fail at that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.protocol import option
from treadle.rollout.rewards import builtin

Score = dict[str, float]  # `score`, and any other figures
Function = str | Callable[..., Any]

BUILT_IN = (*builtin.__all__, "code_tests", "judge", "classifier", "auto")


class Answered(dict[str, float]):
    """A `Score` that also has the answer which the reward found in the response, for a majority vote."""

    pred = ""  # if it found none


def with_answer(score: Score, pred: str | None) -> Score:
    if pred is None:
        return score
    answered = Answered(score)
    answered.pred = pred
    return answered


def answer_of(score: Score) -> str | None:
    """What the reward gave as `pred`, as text."""
    if isinstance(score, Answered):
        return score.pred
    return repr(score["pred"]) if "pred" in score else None


class RewardFailure(Exception):
    """A call that hung, raised, ended two workers, or returned no finite number."""


class Abstained(RewardFailure):
    """A function of TRL's kind returned None: it does not apply to the row. A sum goes on without it."""


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """What scores a response."""

    function: Function | tuple[Function, ...] | None = option(
        None,
        f"file.py:name, package.module:name, a built-in ({', '.join(BUILT_IN)}), or a list to add up. "
        "Required, unless an environment or an agent gives the reward.",
        path=True,
    )
    weights: tuple[float, ...] = option((), "One for each function; by default all are 1.")
    routes: dict[str, Function] = option(
        dict, "For auto: the function for each data_source, in which * stands for any text.", path=True
    )
    options: dict[str, Any] = option(dict, "Further arguments, for those functions that take them.")
    timeout: float = option(30.0, "The seconds after which a call is killed, and counts as failed.", gt=0)
    workers: int = option(4, "The most worker processes of a function. They start as they are needed.", ge=1)
    concurrency: int = option(16, "The most calls of an async function that a worker runs at once.", ge=1)
    batch_size: int = option(64, "The most responses in a call of a batched function.", ge=1)

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.functions):
            raise ValueError(f"there are {len(self.weights)} weights for {len(self.functions)} functions")
        if self.routes and "auto" not in self.functions:
            raise ValueError("routes have no effect unless function is auto, or a list with it")
        if "auto" in self.routes.values():
            raise ValueError("a route cannot lead to auto")

    @property
    def functions(self) -> tuple[Function, ...]:
        if isinstance(self.function, tuple | list):
            return tuple(self.function)
        return () if self.function is None else (self.function,)

    def uses(self, name: str) -> bool:
        return name in (*self.functions, *self.routes.values())
