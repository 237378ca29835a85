"""Turns single calls into batches."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any


class Batcher:
    """Whenever one of the `lanes` is free, it gives `run` up to `size` of the items that wait."""

    def __init__(
        self, run: Callable[[list[Any]], Awaitable[Sequence[Any]]], size: int, lanes: int = 1
    ) -> None:
        self._run, self._size, self._lanes = run, size, lanes
        self._waiting: deque[tuple[Any, asyncio.Future[Any]]] = deque()
        self._busy: set[asyncio.Task[Any] | None] = set()

    async def __call__(self, item: Any) -> Any:
        self._waiting.append((item, result := asyncio.get_running_loop().create_future()))
        if len(self._busy) < self._lanes:
            self._busy.add(asyncio.create_task(self._drain()))
        return await result

    async def close(self) -> None:
        tasks = [task for task in self._busy if task and task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _drain(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            taken = [(item, result) for item, result in taken if not result.done()]
            try:
                values = await self._run([item for item, _ in taken]) if taken else []
            except Exception as error:
                values = [error] * len(taken)
            for (_, result), value in zip(taken, values, strict=True):
                if not result.done():
                    (result.set_exception if isinstance(value, Exception) else result.set_result)(value)
        self._busy.remove(asyncio.current_task())
