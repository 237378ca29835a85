"""`Rewards`: routes a response to its functions, and adds up their scores."""

import asyncio
import contextlib
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from treadle.protocol import UserError
from treadle.rollout.rewards.classifier import Classifier, ClassifierOptions, Logits, served_logits
from treadle.rollout.rewards.code import code_tests
from treadle.rollout.rewards.judge import JudgeOptions, judge
from treadle.rollout.rewards.options import Abstained, Function, RewardOptions, Score, answer_of, with_answer
from treadle.rollout.rewards.pool import RewardPool
from treadle.rollout.rewards.signature import Signature
from treadle.rollout.sandbox import Sandbox

# The names that verl's data sets carry.
_ROUTES = {
    "openai/gsm8k": "gsm8k",
    **dict.fromkeys(
        ["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"], "math_verify"
    ),
    **dict.fromkeys(["math", "math_dapo*", "aime*", "numina_*", "hiyouga/geometry3k"], "math_verify"),
    **dict.fromkeys(["codecontests", "apps", "codeforces", "taco"], "code_tests"),
    "reasoning_gym*": "reasoning_gym",
}


class Rewards:
    """Use it in `async with`, which checks the functions that the options name.

    Args:
        logits: runs the classifier, unless a server does.
    """

    def __init__(
        self,
        options: RewardOptions,
        *,
        sandbox: Sandbox | None = None,
        judge: JudgeOptions | None = None,
        classifier: ClassifierOptions | None = None,
        logits: Logits | None = None,
    ) -> None:
        self._options = options
        self._sandbox, self._logits = sandbox, logits
        self._judge, self._classifier = judge or JudgeOptions(), classifier or ClassifierOptions()
        names = [_name(function) for function in options.functions]
        self._names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
        self._scorers: dict[Hashable, Callable[..., Awaitable[Score]]] = {}
        self._routed: dict[str, list[Function]] = {}
        self._need_answer: set[Hashable] = {"code_tests"}
        self._signatures: dict[Hashable, Signature] = {}
        self._unused = set(options.options)
        self._opening = asyncio.Lock()
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with self._cleanup:
            named = (*self._options.functions, *self._options.routes.values())
            await self._open(function for function in named if function != "auto")
            if self._unused:
                raise UserError(f"reward.options.{min(self._unused)}: no reward function takes this.")
            self._refuse_idle_limits()
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    @property
    def needs_answer(self) -> bool:
        """Whether every row must have a `ground_truth`, whatever its `data_source`."""
        return not self._need_answer.isdisjoint(map(_key, self._options.functions))

    async def check(self, data_source: str, *, has_answer: bool, columns: Sequence[str] = ()) -> None:
        """Raises `UserError` if such a row cannot be scored."""
        for function in await self._route(data_source):
            if _key(function) in self._need_answer and not has_answer:
                raise UserError(
                    f"the reward for {data_source!r} needs an answer. Add it, or set data.answer_key."
                )
            signature = self._signatures.get(_key(function))
            if signature and (lacking := signature.lacking(columns, has_answer=has_answer)):
                raise UserError(
                    f"reward.function: {_name(function)} takes {lacking[0]!r}, and the row has "
                    f"{', '.join(columns)}. A reward is called by keyword, with the row's columns, the "
                    f"entries of reward.options, and {', '.join(signature.offered)}."
                )

    async def score(self, *, data_source: str, **arguments: Any) -> Score:
        """As `RewardPool.score`. A sum also has each part as `NAME`, and its figures as `NAME/FIGURE`."""
        functions = self._routed.get(data_source) or await self._route(data_source)
        calls = [self._scorers[_key(each)](data_source=data_source, **arguments) for each in functions]
        if len(calls) == 1 and not self._options.weights:
            return await calls[0]
        parts: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
        for part in parts:
            if isinstance(part, BaseException) and not isinstance(part, Abstained):
                raise part
        named = zip(self._names, self._options.weights or [1] * len(parts), parts, strict=True)
        if not (given := [each for each in named if not isinstance(each[2], Abstained)]):
            raise Abstained("every function returned None")
        return add_up(given)

    def _refuse_idle_limits(self) -> None:
        """Those that `auto` may open later are plain functions."""
        signatures = self._signatures.values()
        for name, kind, applies in (
            ("concurrency", "an async", any(each.concurrent for each in signatures)),
            ("batch_size", "a batched", any(each.kind != "single" for each in signatures)),
        ):
            if not applies and getattr(self._options, name) != getattr(RewardOptions, name):
                raise UserError(f"reward.{name}: this has no effect without {kind} function. Leave it out.")

    async def _route(self, source: str) -> list[Function]:
        if source not in self._routed:
            functions = [self._for(source) if each == "auto" else each for each in self._options.functions]
            await self._open(functions)
            self._routed[source] = functions
        return self._routed[source]

    def _for(self, source: str) -> Function:
        for pattern, function in (*self._options.routes.items(), *_ROUTES.items()):
            if source == pattern or fnmatch.fnmatchcase(source, pattern):
                return function
        raise UserError(f"no reward is known for the data_source {source!r}. Name one in reward.routes.")

    async def _open(self, functions: Iterable[Function]) -> None:
        async with self._opening:
            for function in functions:
                if _key(function) not in self._scorers:
                    self._scorers[_key(function)] = await self._scorer(function)

    async def _scorer(self, function: Function) -> Callable[..., Awaitable[Score]]:
        """Those that only wait for something else run on this event loop, and all others in workers."""
        enter = self._cleanup.enter_async_context
        if function == "code_tests":
            sandbox = self._sandbox or await enter(Sandbox())
            await sandbox.check()
            return functools.partial(code_tests, sandbox)
        if function == "judge":
            return functools.partial(judge, self._judge, await enter(self._judge.remote()))
        if function == "classifier":
            options, logits = self._classifier, self._logits
            if options.url:
                logits = functools.partial(served_logits, options.backend, await enter(options.remote()))
            if not logits:
                raise UserError("classifier.url: outside a training run, the classifier needs a server.")
            return Classifier(options, logits).score
        pool = await enter(RewardPool(replace(self._options, function=function, weights=(), routes={})))
        self._signatures[_key(function)] = pool.signature
        self._unused -= {*pool.signature.options}
        if pool.signature.needs_answer:
            self._need_answer.add(_key(function))
        return pool.score


def add_up(parts: Sequence[tuple[str, float, Score]]) -> Score:
    """The sum of scores, each with its name and weight. One without `turn_rewards` goes to the last turn."""
    total: Score = defaultdict(float)
    last_turn = [key for _, _, part in parts for key in part if key.startswith("turn_rewards/")][-1:]
    for name, weight, part in parts:
        total[name] = part["score"]
        if "turn_rewards/0" not in part:
            part = part | dict.fromkeys(last_turn, part["score"])
        for key, value in part.items():
            if key == "score" or key.startswith("turn_rewards/"):
                total[key] += weight * value
            else:
                total[f"{name}/{key}"] = value
    answers = (answer_of(part) for _, _, part in parts)
    return with_answer(dict(total), next((answer for answer in answers if answer is not None), None))


def _key(function: Function) -> Hashable:
    """A callable object need not have a hash."""
    return function if isinstance(function, str) else id(function)


def _name(function: Function) -> str:
    name = function.rpartition(":")[2] if isinstance(function, str) else getattr(function, "__name__", "part")
    return "part" if name == "score" else name
