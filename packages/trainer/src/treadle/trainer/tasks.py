"""Awaits several things at once."""

import asyncio
from collections.abc import Awaitable, Iterable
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
