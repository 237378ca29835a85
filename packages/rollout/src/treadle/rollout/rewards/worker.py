"""The program of a reward worker. It imports nothing of treadle, so it starts in milliseconds.

It reads pickles from the socket whose descriptor is its argument: first the function, then the id and
arguments of each call. It answers each with a line of JSON that has the `id`, and `result` or `error`.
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

# What a reward may take, and the names under which a batched one takes lists of them.
ARGUMENTS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
    "messages": "conversations",
}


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
    """How the function is to be called."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    batched = "solution_strs" in parameters
    spelling = {name: plural if batched else name for name, plural in ARGUMENTS.items()}
    # A conversation is costly to send, so only a function that names it gets it.
    names = [name for name in ARGUMENTS if spelling[name] in parameters or (takes_any and name != "messages")]
    taken = [name for name in options if takes_any or name in parameters]
    try:
        signature.bind(**dict.fromkeys([*map(spelling.__getitem__, names), *taken]))
    except TypeError as error:
        raise TypeError(
            f"{error}. A reward is called by keyword, with any of {', '.join(spelling.values())} "
            "and the entries of reward.options."
        ) from None
    bare = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return {
        "names": names,
        "required": [name for name in names if spelling[name] in bare],
        "options": taken,
        "batched": batched,
        "concurrent": inspect.iscoroutinefunction(function) and not batched,
    }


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
            number, arguments = pickle.load(self._requests)
            self._reply(number, _outcome(self._call, arguments))

    def _load(self) -> dict[str, Any]:
        sys.path[:] = pickle.load(self._requests)
        function, rank, options, self._timeout = pickle.load(self._requests)
        if isinstance(function, str):
            if (file := Path(function.rpartition(":")[0])).suffix == ".py":
                sys.path.insert(0, str(file.parent))  # as for a script, the files beside it come first
            function = load_function(function)
        stateful = inspect.isclass(function)
        function = function(rank, options).score if stateful else function
        signature = _describe(function, options)
        self._function = functools.partial(function, **{name: options[name] for name in signature["options"]})
        return signature | ({"options": list(options)} if stateful else {})

    def _call(self, arguments: dict[str, Any]) -> Any:
        result = self._function(**arguments)
        result = self._runner.run(result) if inspect.iscoroutine(result) else result
        if (responses := arguments.get("solution_strs")) is None:
            return as_figures(result)
        if len(results := list(result)) != len(responses):
            raise ValueError(f"it returned {len(results)} scores for {len(responses)} responses")
        return [_outcome(as_figures, each) for each in results]

    async def _serve_concurrently(self) -> None:
        loop, calls = asyncio.get_running_loop(), set()
        reader = ThreadPoolExecutor(1)  # the function may fill the loop's own threads
        while await loop.run_in_executor(reader, self._requests.peek, 1):
            calls.add(call := asyncio.create_task(self._call_async(*pickle.load(self._requests))))
            call.add_done_callback(calls.remove)

    async def _call_async(self, number: int, arguments: dict[str, Any]) -> None:
        try:
            async with asyncio.timeout(self._timeout) as clock:
                outcome: dict[str, Any] = {"result": as_figures(await self._function(**arguments))}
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
