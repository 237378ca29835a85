"""The program of a reward worker. It imports nothing of treadle, so it starts in milliseconds.

It reads pickles from the socket whose descriptor is its argument: first the function, then the
arguments of each call. It answers each with a line of JSON: `{"result": ...}` or `{"error": ...}`.
The function runs on the main thread, where signals work.
"""

import asyncio
import ctypes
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
from pathlib import Path
from typing import Any

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def load_function(spec: str) -> Callable[..., Any]:
    """The function that `file.py:name` or `package.module:name` names."""
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        path = Path(source)
        sys.path.append(str(path.parent))  # for the files beside it
        module = sys.modules[f"treadle_user_{path.stem}"] = types.ModuleType(f"treadle_user_{path.stem}")
        module.__file__ = source
        # Not by import, whose cache of bytecode misses an edit of the same size within a second.
        exec(compile(path.read_bytes(), source, "exec"), module.__dict__)
    else:
        module = importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        raise AttributeError(f"{source} has no function {name!r}")
    return function


def _accepted(function: Callable[..., Any]) -> list[str]:
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    names = [name for name in ARGUMENTS if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"{error}. A reward is called by keyword, with any of {', '.join(ARGUMENTS)}."
        ) from None
    return names


def _figures(result: Any) -> dict[str, float]:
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


def _serve(descriptor: int) -> None:
    if sys.platform == "linux":  # dies with the trainer, even inside a call that never returns
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    channel = socket.socket(fileno=descriptor).makefile("rwb")

    def reply(**message: Any) -> None:
        channel.write(json.dumps(message).encode() + b"\n")
        channel.flush()

    try:
        sys.path[:] = pickle.load(channel)
        function = pickle.load(channel)
        if isinstance(function, str):
            if (file := Path(function.rpartition(":")[0])).suffix == ".py":
                sys.path.insert(0, str(file.parent))  # as for a script, the files beside it come first
            function = load_function(function)
        names = _accepted(function)
    except (Exception, SystemExit) as error:
        reply(error=describe_error(error))
        return
    parameters = inspect.signature(function).parameters
    reply(result=[name for name, p in parameters.items() if name in names and p.default is p.empty])
    with asyncio.Runner() as runner:
        while channel.peek(1):
            arguments = pickle.load(channel)
            try:
                result = function(**{name: arguments[name] for name in names})
                figures = _figures(runner.run(result) if inspect.iscoroutine(result) else result)
            except (Exception, SystemExit) as error:
                reply(error=describe_error(error))
            else:
                reply(result=figures)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
