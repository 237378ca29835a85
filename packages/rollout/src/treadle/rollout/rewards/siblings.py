"""Brings the responses to one prompt together, for a function that scores them in one call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

Call = dict[str, Any]  # what is known of one response
ScoreAll = Callable[[list[Call]], Awaitable[Sequence[Any]]]


class Siblings:
    """Each of `size` episodes says when it has ended. Only those that ask for `together` wait for others."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._calls: dict[int, Call | None] = {}
        self._whole = asyncio.Event()
        self._results: dict[ScoreAll, asyncio.Future[Sequence[Any]]] = {}

    def ended(self, index: int, call: Call | None) -> None:
        """An episode that failed has no `call`."""
        self._calls[index] = call
        if len(self._calls) == self._size:
            self._whole.set()

    async def together(self, index: int, score: ScoreAll) -> Any:
        """This episode's entry of what `score` gives, which is called once, in the order of the indices."""
        await self._whole.wait()
        calls = {each: call for each in range(self._size) if (call := self._calls[each])}
        if score not in self._results:
            self._results[score] = asyncio.ensure_future(score(list(calls.values())))
        return (await self._results[score])[list(calls).index(index)]
