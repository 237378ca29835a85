"""Ends a run early, at a point where it can be saved."""

import asyncio
import contextvars
import signal
import threading
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

R = TypeVar("R")

OUT_OF_TIME = 75  # EX_TEMPFAIL, the exit status that asks to be run again

# Signals reach only the main thread. If an app runs on another, its request is in this list while it listens.
LISTENING: contextvars.ContextVar[list["StopRequest"]] = contextvars.ContextVar("listening")


class Stopped(Exception):
    """The run is saved, and the same command goes on from there."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


class StopRequest:
    """Inside `with`, a first SIGINT or SIGTERM only sets `reason`. A second acts as usual."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.reason: asyncio.Future[Stopped] = self._loop.create_future()
        self.signalled = False
        self._handlers: dict[signal.Signals, Any] = {}
        self._listening = LISTENING.get([])

    def __enter__(self) -> Self:
        self._listening.append(self)
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                kind: signal.signal(kind, self.on_signal) for kind in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        self._listening.clear()
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def ask_at(self, deadline: float) -> None:
        """`deadline` is on the event loop's clock."""
        stop = Stopped("run.max_minutes is up", OUT_OF_TIME)
        if deadline <= self._loop.time():
            self._ask(stop)
        else:
            self._loop.call_at(deadline, self._ask, stop)

    async def unless_asked(self, work: Coroutine[Any, Any, R]) -> R | None:
        """The result of `work`, or None if a stop was asked for first, which cancels it."""
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self.reason]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def on_signal(self, number: int, _: object = None) -> None:
        self.__exit__()
        self.signalled = True
        self._loop.call_soon_threadsafe(self._ask, Stopped(signal.Signals(number).name, 128 + number))

    def _ask(self, stop: Stopped) -> None:
        if not self.reason.done():
            self.reason.set_result(stop)
