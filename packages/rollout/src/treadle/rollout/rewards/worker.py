"""The program of a reward worker. It imports nothing of treadle, so it starts in milliseconds.

It reads pickles from the socket whose descriptor is its argument: first the function, then the id and
request of each call. It answers each with a line of JSON that has the `id`, and `result` or `error`.
The function runs on the main thread, where signals work.
"""

import asyncio
import ctypes
import functools
import importlib
import inspect
import json
import math
import pickle
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_LONGEST_PRED = 10_000  # characters


class RewardWorker:
    """A reward with state. Each worker process makes one, calls `setup`, and then `score` for each response.

    `rank` is from 0 to `reward.workers - 1`, and `options` is `reward.options`.
    """

    score: Callable[..., Any]  # takes and returns what a reward function does

    def __init__(self, rank: int, options: dict[str, Any]) -> None:
        self.rank = rank
        self.options = options
        self.setup()

    def setup(self) -> None:
        """Loads whatever `score` needs. `reward.timeout` does not apply to it."""


def load_function(spec: str, files: dict[str, types.ModuleType] | None = None) -> Callable[..., Any]:
    """The function that `file.py:name` or `package.module:name` names. `files` keeps those that have run."""
    source, _, name = spec.rpartition(":")
    files = {} if files is None else files
    if not source.endswith(".py"):
        module = importlib.import_module(source)
    elif source in files:
        module = files[source]
    else:
        path = Path(source)
        sys.path.append(str(path.parent))  # for the files beside it
        module = sys.modules[f"treadle_user_{path.stem}"] = types.ModuleType(f"treadle_user_{path.stem}")
        module.__file__ = source
        # Not by import, whose cache of bytecode misses an edit of the same size within a second.
        exec(compile(path.read_bytes(), source, "exec"), module.__dict__)
        files[source] = module
    if not callable(function := getattr(module, name, None)):
        raise AttributeError(f"{source} has no function {name!r}")
    return function


def _describe(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The fields of its `Signature`."""
    parameters = inspect.signature(function).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
        raise TypeError("a reward is called by keyword, and this one has a positional-only argument")
    named = {
        each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    taken = [name for name in options if takes_any or name in named]
    names = [name for name in named if name not in taken]
    kind = "batched" if "solution_strs" in names else "single"
    has_solution = "solution_str" in names or "solution_strs" in names
    if {"prompts", "completions", "completion_ids"} & {*names} and not has_solution:
        kind = "trl"
    return {
        "kind": kind,
        "names": names,
        "required": [name for name in names if named[name].default is inspect.Parameter.empty],
        "takes_any": takes_any,
        "options": taken,
        "concurrent": inspect.iscoroutinefunction(function) and kind != "batched",
    }


class _TrainerState(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainer_state has global_step, and with run.steps max_steps, but no {name}")


class _Call:
    """The arguments of one call, and what its result means. `count` is None unless they are lists."""

    def __init__(self, signature: dict[str, Any], arguments: dict[str, Any], count: int | None) -> None:
        self.arguments, self._count = arguments, count
        self._is_trl = signature["kind"] == "trl"
        self._logged: list[dict[str, Any]] = [{} for _ in range(count or 0)]
        if self._is_trl:
            if "trainer_state" in arguments:
                arguments["trainer_state"] = _TrainerState(**arguments["trainer_state"][0])
            logs = {"log_extra": self._log_each, "log_metric": self._log_all}
            arguments |= {
                name: logs[name] for name in logs if signature["takes_any"] or name in signature["names"]
            }

    def scores(self, result: Any) -> Any:
        if self._count is None:
            return as_figures(result) | _pred(result)
        if len(results := list(result)) != self._count:
            raise ValueError(f"it returned {len(results)} scores for {self._count} responses")
        return [_outcome(self._score, *each) for each in zip(results, self._logged, strict=True)]

    def _score(self, result: Any, logged: dict[str, Any]) -> dict[str, Any] | None:
        if self._is_trl and result is None:
            return None
        return as_figures(logged | {"score": 0}) | as_figures(result) | _pred(result)

    def _log_each(self, column: str, values: list[Any]) -> None:
        for logged, value in zip(self._logged, values, strict=False):
            logged[column] = value

    def _log_all(self, name: str, value: float) -> None:
        self._log_each(name, [value] * len(self._logged))


def as_figures(result: Any) -> dict[str, float]:
    """`score`, and whichever other entries are finite numbers. A list's are `name/0`, `name/1` and so on."""
    entries = dict(result) if isinstance(result, Mapping) else {"score": result}
    for name, value in list(entries.items()):
        if isinstance(value, list | tuple):
            entries |= {f"{name}/{index}": item for index, item in enumerate(value)}
    figures = {
        str(name): number for name, value in entries.items() if math.isfinite(number := _number(value))
    }
    if "score" not in figures:
        raise ValueError(f"it returned {result!r:.200}, not a finite number or a dict with one as 'score'")
    return figures


def _pred(result: Any) -> dict[str, Any]:
    """The answer that a reward found, as text, unless it is a number and so among the figures."""
    entries = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    if "pred" not in entries or math.isfinite(_number(pred := entries["pred"])):
        return {}
    return {"pred": "" if pred is None else str(pred)[:_LONGEST_PRED]}


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def describe_error(error: BaseException) -> str:
    """The error and the line of the user's code that raised it."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if frame.filename != __file__ and not frame.filename.startswith("<")]
    own = [
        frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))
    ] or frames
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error!s:.500}{where}"


def _outcome(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    try:
        return {"result": function(*arguments)}
    except (Exception, SystemExit) as error:
        return {"error": describe_error(error)}


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._requests = channel.makefile("rb")
        self._runner = asyncio.Runner()

    def serve(self) -> None:
        self._reply(0, loaded := _outcome(self._load))
        if "error" in loaded:
            return
        if loaded["result"]["concurrent"]:
            self._runner.run(self._serve_concurrently())
        while self._requests.peek(1):
            number, request = pickle.load(self._requests)
            self._reply(number, _outcome(self._call, request))

    def _load(self) -> dict[str, Any]:
        sys.path[:] = pickle.load(self._requests)
        function, rank, options, self._timeout = pickle.load(self._requests)
        if isinstance(function, str):
            if (file := Path(function.rpartition(":")[0])).suffix == ".py":
                sys.path.insert(0, str(file.parent))  # as for a script, the files beside it come first
            function = load_function(function)
        stateful = inspect.isclass(function)
        function = function(rank, options).score if stateful else function
        signature = self._signature = _describe(function, options)
        self._function = functools.partial(function, **{name: options[name] for name in signature["options"]})
        return signature | ({"options": list(options)} if stateful else {})

    def _call(self, request: tuple[dict[str, Any], int | None]) -> Any:
        call = _Call(self._signature, *request)
        result = self._function(**call.arguments)
        return call.scores(self._runner.run(result) if inspect.iscoroutine(result) else result)

    async def _serve_concurrently(self) -> None:
        loop, calls = asyncio.get_running_loop(), set()
        reader = ThreadPoolExecutor(1)  # the function may fill the loop's own threads
        while await loop.run_in_executor(reader, self._requests.peek, 1):
            calls.add(call := asyncio.create_task(self._call_async(*pickle.load(self._requests))))
            call.add_done_callback(calls.remove)

    async def _call_async(self, number: int, request: tuple[dict[str, Any], int | None]) -> None:
        call = _Call(self._signature, *request)
        try:
            async with asyncio.timeout(self._timeout) as clock:
                outcome: dict[str, Any] = {"result": call.scores(await self._function(**call.arguments))}
        except (Exception, SystemExit) as error:
            late = f"it gave no answer in {self._timeout:g} s"
            outcome = {"error": late if clock.expired() else describe_error(error)}
        self._reply(number, outcome)

    def _reply(self, number: int, outcome: dict[str, Any]) -> None:
        self._channel.sendall(json.dumps({"id": number, **outcome}).encode() + b"\n")


if __name__ == "__main__":
    if sys.platform == "linux":  # dies with the trainer, even inside a call that never returns
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    _Server(socket.socket(fileno=int(sys.argv[1]))).serve()
