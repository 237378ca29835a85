"""Awaits several things at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

R = TypeVar("R")


async def all_of(calls: Iterable[Awaitable[R]]) -> list[R]:
    """As `asyncio.gather`, but the first failure cancels the others."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def as_they_end(calls: Iterable[Awaitable[R]], most: int, take: Callable[[R], None]) -> None:
    """Keeps `most` of `calls` running: the next begins as soon as any ends. A failure cancels the rest."""
    waiting = iter(calls)

    async def work() -> None:
        for call in waiting:
            take(await call)

    await all_of(work() for _ in range(most))
