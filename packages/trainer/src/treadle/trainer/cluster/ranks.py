"""The workers of a run, and how those that train are called together."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.protocol import UserError
from treadle.trainer.cluster.worker import Worker
from treadle.trainer.tasks import all_of

R = TypeVar("R")


class RankLost(Exception):
    """A training rank has died or hangs, so the others cannot go on."""

    saved = 0  # the step of the run's newest checkpoint


class Ranks:
    """Workers that form one process group."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.turn = asyncio.Lock()  # held over collective calls, so that all ranks see them in one order

    async def each(self, call: Callable[[Worker], Awaitable[R]]) -> list[R]:
        async with self.turn:
            return await self.together(map(call, self.workers))

    async def together(self, calls: Iterable[Awaitable[R]]) -> list[R]:
        try:
            return await all_of(calls)
        except (UserError, RankLost):
            raise
        except Exception:
            # The ranks beside a dead one fail too, and often first.
            await all_of(worker.describe() for worker in self.workers)
            raise


@dataclass(frozen=True)
class Cluster:
    ranks: Mapping[str, Ranks]  # the actor's, and those of each role with devices of its own
    samplers: list[Worker]  # some of the actor's ranks, unless they have devices of their own
    replace_sampler: Callable[[int], Awaitable[Worker]] | None = None  # if they do
    share: Callable[[Any], Any] = lambda value: value  # copies an argument once, for many workers
