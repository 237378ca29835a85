"""Runs a reward function in worker processes that can be killed."""

import asyncio
import contextlib
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from treadle.protocol import UserError, option
from treadle.rollout.rewards import builtin, worker

Score = dict[str, float]  # `score`, and any other figures

_IMPORT_TIMEOUT = 300  # seconds; a reward's file may load a model


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """What scores a response."""

    function: str | Callable[..., Any] = option(
        ..., f"file.py:name, package.module:name, or a built-in: {', '.join(builtin.__all__)}.", path=True
    )
    timeout: float = option(30.0, "The seconds after which a call is killed, and counts as failed.", gt=0)
    workers: int = option(4, "The most worker processes. They start as they are needed.", ge=1)


class RewardFailure(Exception):
    """A call that hung, raised, ended two workers, or returned no finite number."""


class _Died(RewardFailure):
    """The worker's process ended, which need not be the call's doing."""


class RewardPool:
    """Use it in `async with`, which checks that the function loads and later ends the workers."""

    def __init__(self, options: RewardOptions) -> None:
        self._options = options
        self._function = options.function
        if self._function in builtin.__all__:
            self._function = f"{builtin.__file__}:{self._function}"
        elif isinstance(self._function, str) and ":" not in self._function:
            raise UserError(
                f"reward.function: {self._function!r} is not a built-in ({', '.join(builtin.__all__)}). "
                "Name your own as file.py:name or package.module:name."
            )
        self.required: list[str] = []  # the arguments for which the function has no default
        self._idle: list[_Worker] = []
        self._places = asyncio.Semaphore(options.workers)

    async def __aenter__(self) -> Self:
        try:
            self._idle.append(await _Worker.start(self._function))
        except RewardFailure as failure:
            raise UserError(f"reward.function: cannot load {self._options.function}: {failure}") from None
        self.required = self._idle[0].required
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def score(
        self, *, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any
    ) -> Score:
        """Calls the function with those of the arguments that it takes. Raises `RewardFailure`."""
        values = (data_source, solution_str, ground_truth, extra_info)
        message = pickle.dumps(dict(zip(worker.ARGUMENTS, values, strict=True)))
        async with self._places:
            try:
                return await self._ask(self._idle.pop() if self._idle else None, message)
            except _Died:
                return await self._ask(None, message)  # a new one, as the idle ones may be dead too

    async def _ask(self, process: "_Worker | None", message: bytes) -> Score:
        process = process or await _Worker.start(self._function)
        try:
            return await process.ask(message, self._options.timeout)
        finally:
            if process.alive:
                self._idle.append(process)


class _Worker:
    def __init__(
        self, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.alive = True
        self.required: list[str] = []
        self._process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def start(cls, function: str | Callable[..., Any]) -> Self:
        greeting = pickle.dumps([*sys.path, os.getcwd()]) + _by_value(function)  # noqa: PTH109
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from it, and lets `kill` reach what it starts.
            process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ},
            )
        started = cls(process, *await asyncio.open_connection(sock=ours, limit=2**24))
        try:
            started.required = await started.ask(greeting, _IMPORT_TIMEOUT)
        except RewardFailure:
            started.kill()
            raise
        return started

    async def ask(self, message: bytes, seconds: float) -> Any:
        line = b""
        try:
            self._writer.write(message)
            with contextlib.suppress(ConnectionError):
                async with asyncio.timeout(seconds):
                    line = await self._reader.readline()
        except TimeoutError:
            raise RewardFailure(f"it gave no answer in {seconds:g} s, and was killed") from None
        finally:
            if not line:  # also when the caller is cancelled, as the answer would reach the next one
                self.kill()
        if not line:
            raise _Died(f"its process ended with status {self._process.returncode}")
        answer = json.loads(line)
        if "error" in answer:
            raise RewardFailure(answer["error"])
        return answer["result"]

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._writer.close()


def _by_value(function: str | Callable[..., Any]) -> bytes:
    """Plain pickle sends only a function's name, which a lambda or a notebook's function lacks."""
    return (pickle if isinstance(function, str) else importlib.import_module("cloudpickle")).dumps(function)
