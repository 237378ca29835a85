"""Runs a reward function in worker processes that can be killed."""

import asyncio
import contextlib
import importlib
import importlib.util
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from treadle.protocol import UserError
from treadle.rollout.rewards import builtin, worker
from treadle.rollout.rewards.batcher import Batcher
from treadle.rollout.rewards.options import (
    BUILT_IN,
    Abstained,
    RewardFailure,
    RewardOptions,
    Score,
    with_answer,
)
from treadle.rollout.rewards.siblings import Call, ScoreAll
from treadle.rollout.rewards.signature import Signature

_IMPORT_TIMEOUT = 300  # seconds; a reward's file may load a model
_GRACE = 1  # seconds for a worker to report an async call's timeout itself
_EXTRAS = {"math_verify": "math", "reasoning_gym": "gym"}  # built-ins that are named for their library

Request = tuple[dict[str, Any], int | None]  # the arguments, and their length if they are lists


class _Died(RewardFailure):
    """The worker's process ended, which need not be the call's doing."""


class RewardPool:
    """Use it in `async with`, which checks that the function loads and later ends the workers."""

    def __init__(self, options: RewardOptions) -> None:
        self._options = options
        (function,) = options.functions
        if isinstance(function, str) and function in _EXTRAS and not importlib.util.find_spec(function):
            raise UserError(f"reward.function: {function} needs `pip install treadle[{_EXTRAS[function]}]`.")
        if function in builtin.__all__:
            function = f"{builtin.__file__}:{function}"
        elif isinstance(function, str) and ":" not in function:
            raise UserError(
                f"reward.function: {function!r} is not a built-in ({', '.join(BUILT_IN)}). "
                "Name your own as file.py:name or package.module:name."
            )
        # Plain pickle sends only a function's name, which a lambda or a notebook's function lacks.
        self._dump = (pickle if isinstance(function, str) else importlib.import_module("cloudpickle")).dumps
        self._function = function
        self._workers = [self._new_worker(rank) for rank in range(options.workers)]
        self._places: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()  # the last one used is warm
        self._alone = asyncio.Semaphore(options.workers)
        self._batcher = Batcher(self._score_batch, options.batch_size, options.workers)

    async def __aenter__(self) -> Self:
        try:
            self.signature = Signature(**await self._workers[0].start())
        except RewardFailure as failure:
            raise UserError(f"reward.function: cannot load {self._options.function}: {failure}") from None
        self._shared = self.signature.concurrent
        for place in self._workers[::-1] * (self._options.concurrency if self._shared else 1):
            self._places.put_nowait(place)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._batcher.close()
        for process in self._workers:
            process.close()

    async def score(
        self,
        *,
        data_source: str,
        solution_str: str,
        ground_truth: Any,
        extra_info: Any,
        messages: Sequence[Any] = (),
        columns: Mapping[str, Any] | None = None,
        prompt: str | Sequence[Any] = "",
        completion_ids: Sequence[int] = (),
        progress: Mapping[str, int] | None = None,
        together: Callable[[ScoreAll], Awaitable[Any]] | None = None,
    ) -> Score:
        """Calls the function with those of the arguments and columns that it takes. Raises `RewardFailure`.

        Args:
            prompt, completion_ids, progress: for a function of TRL's kind. The last is its `trainer_state`.
            together: `Siblings.together`, through which such a function sees a whole group.
        """
        call = {
            "data_source": data_source,
            "solution_str": solution_str,
            "ground_truth": ground_truth,
            "extra_info": extra_info,
            "messages": messages,
            "columns": columns or {},
            "prompt": prompt,
            "completion_ids": completion_ids,
            "progress": progress or {},
        }
        if self.signature.kind == "single":
            return _as_score(_result(await self._call((self.signature.of_one(call), None))))
        if together and self.signature.kind == "trl":
            outcome = await together(self._score_batch)
        else:
            outcome = await self._batcher(call)
        if (score := _result(outcome)) is None:
            raise Abstained("it returned None")
        return _as_score(score)

    async def _score_batch(self, calls: list[Call]) -> list[dict[str, Any]]:
        return _result(await self._call((self.signature.of_many(calls), len(calls))))

    async def _call(self, arguments: Request) -> dict[str, Any]:
        seconds, process = self._options.timeout, await self._places.get()
        try:
            with contextlib.suppress(_Died):
                return await process.ask(arguments, seconds + _GRACE * self._shared, shared=self._shared)
            if not self._shared:
                return await process.ask(arguments, seconds)
            # Any of the calls that shared the worker may have ended it, so each now gets its own.
            async with self._alone:
                with contextlib.closing(self._new_worker(process.rank)) as alone:
                    return await alone.ask(arguments, seconds)
        finally:
            self._places.put_nowait(process)

    def _new_worker(self, rank: int) -> "_Worker":
        job = (self._function, rank, self._options.options, self._options.timeout)
        return _Worker(rank, pickle.dumps([*sys.path, os.getcwd()]) + self._dump(job))  # noqa: PTH109


class _Worker:
    """A process that starts when it is needed, and again after it has ended."""

    def __init__(self, rank: int, greeting: bytes) -> None:
        self.rank = rank
        self._greeting = greeting
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._ready = False
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}

    async def start(self) -> dict[str, Any]:
        """Returns what the worker says of the function's signature."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_connection(sock=ours, limit=2**24)
            # A session of its own keeps Ctrl-C from it, and lets `close` reach what it starts.
            self._process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ},
            )
        self._listener = asyncio.create_task(self._listen(reader))
        try:
            signature = _result(await self._exchange(0, self._greeting, _IMPORT_TIMEOUT, shared=False))
        except RewardFailure:
            self.close()
            raise
        self._ready = self._process is not None
        return signature

    async def ask(self, arguments: Request, seconds: float, *, shared: bool = False) -> dict[str, Any]:
        if not self._ready:
            async with self._starting:
                if not self._ready:
                    await self.start()
        number = next(self._ids)
        return await self._exchange(number, pickle.dumps((number, arguments)), seconds, shared=shared)

    async def _exchange(self, number: int, message: bytes, seconds: float, *, shared: bool) -> dict[str, Any]:
        if not self._process:
            raise _Died("its process ended as it started")
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._writer.write(message)
        try:
            async with asyncio.timeout(seconds):
                return await answer
        except TimeoutError:
            if number in self._waiting:
                self.close()
            failure = _Died if shared else RewardFailure
            raise failure(f"it gave no answer in {seconds:g} s, and was killed") from None
        except asyncio.CancelledError:
            if not shared:  # the next call would wait for this one
                self.close()
            raise

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError, ValueError):
            while line := await reader.readline():
                answer = json.loads(line)
                if not (waiting := self._waiting.pop(answer["id"])).done():
                    waiting.set_result(answer)
        self.close()

    def close(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._listener.cancel()
            self._writer.close()
            while self._waiting:
                if not (waiting := self._waiting.popitem()[1]).done():
                    waiting.set_exception(_Died(f"its process ended with status {process.returncode}"))


def _as_score(entries: dict[str, Any]) -> Score:
    return with_answer(entries, entries.pop("pred") if isinstance(entries.get("pred"), str) else None)


def _result(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise RewardFailure(answer["error"])
    return answer["result"]
