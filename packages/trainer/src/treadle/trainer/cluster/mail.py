"""Carries groups to a worker and back. A call costs a millisecond, so it takes all that are waiting."""

import asyncio
import functools
import itertools
import pickle
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from treadle.protocol import DataProto, SamplerLost, UserError
from treadle.trainer.batching import Group, Outcome
from treadle.trainer.cluster.references import refer, set_aside
from treadle.trainer.cluster.worker import Worker

# The rows of all groups without their bulk fields, and pickled, each one's ticket and result.
Parcel = tuple[DataProto, bytes]
_Result = tuple[int, int, list[Outcome]] | Exception  # its first row, the one after its last, its outcomes


class Outbox:
    """The worker's end."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._playing: dict[int, asyncio.Task[Group]] = {}
        self._ended: list[tuple[int, asyncio.Task[Group]]] = []
        self._news = asyncio.Event()
        self._bulk: tuple[str, ...] = ()

    def take(self, requests: bytes) -> None:
        """Each is a ticket with the arguments of `Worker.play`, or with None to cancel it."""
        for ticket, args in pickle.loads(requests):
            if args:
                self._bulk = args[-1].bulk if args[-1] else self._bulk
                self._playing[ticket] = asyncio.create_task(self._worker.play(*args))
                self._playing[ticket].add_done_callback(functools.partial(self._end, ticket))
            elif ticket in self._playing:
                self._playing[ticket].cancel()

    async def collect(self) -> tuple[Parcel, DataProto]:
        """Waits for a group to end. The bulk fields come apart, for the controller to leave unread."""
        await self._news.wait()
        self._news.clear()
        ended, self._ended = self._ended, []
        results: dict[int, _Result] = {}
        batches, rows = [DataProto.from_lists({"tokens": []})], 0
        for ticket, task in ended:
            if error := RuntimeError("cancelled") if task.cancelled() else task.exception():
                if not isinstance(error, UserError | SamplerLost):
                    error = RuntimeError("".join(traceback.format_exception(error)))
                results[ticket] = error
                continue
            batch, outcomes = task.result()
            results[ticket] = (rows, rows := rows + len(batch), outcomes)
            batches.append(batch)
        light, bulk = set_aside(DataProto.concat(batches), self._bulk)
        return (light, pickle.dumps(results)), bulk

    def _end(self, ticket: int, task: asyncio.Task[Group]) -> None:
        del self._playing[ticket]
        self._ended.append((ticket, task))
        self._news.set()


class Inbox:
    """The controller's end.

    Args:
        post: calls `Outbox.take`.
        collect: calls `Outbox.collect`, and gives the parcel and a reference to the bulk.
    """

    def __init__(
        self, post: Callable[[bytes], Awaitable[None]], collect: Callable[[], Awaitable[tuple[Parcel, Any]]]
    ) -> None:
        self._post = post
        self._collect = collect
        self._tickets = itertools.count()
        self._requests: list[tuple[int, Any]] = []
        self._waiting: dict[int, asyncio.Future[Group]] = {}
        self._poster: asyncio.Task[None] | None = None
        self._collector: asyncio.Task[None] | None = None

    async def play(self, *args: Any) -> Group:
        ticket = next(self._tickets)
        result = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self._request(ticket, args)
        if self._collector is None or self._collector.done():
            self._collector = asyncio.create_task(self._collect_all())
        try:
            return await result
        except asyncio.CancelledError:
            if ticket in self._waiting:
                self._request(ticket, None)
            raise

    def close(self, reason: Exception) -> None:
        """Fails the groups that are still out."""
        self._requests.clear()
        for task in filter(None, [self._poster, self._collector]):
            task.cancel()
        self._poster = self._collector = None
        for ticket in list(self._waiting):
            self._deliver(ticket, reason)

    def _request(self, ticket: int, args: Any) -> None:
        self._requests.append((ticket, args))
        if self._poster is None or self._poster.done():
            self._poster = asyncio.create_task(self._post_all())

    async def _post_all(self) -> None:
        try:
            while self._requests:
                requests, self._requests = self._requests, []
                await self._post(pickle.dumps(requests))
        except Exception as error:
            self.close(error)

    async def _collect_all(self) -> None:
        try:
            while self._waiting:
                (light, results), bulk = await self._collect()
                refer(light, bulk)
                for ticket, found in pickle.loads(results).items():
                    failed = isinstance(found, Exception)
                    self._deliver(ticket, found if failed else Group(light[found[0] : found[1]], found[2]))
        except Exception as error:
            self.close(error)

    def _deliver(self, ticket: int, result: Group | Exception) -> None:
        waiting = self._waiting.pop(ticket, None)
        if waiting is None or waiting.cancelled():
            return
        if isinstance(result, Exception):
            waiting.set_exception(result)
        else:
            waiting.set_result(result)
