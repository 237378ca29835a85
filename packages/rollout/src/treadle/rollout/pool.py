"""Spreads work over several samplers."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence

from treadle.protocol import Completion, Request, Transport, Weights
from treadle.rollout.sampler import Sampler

_REMEMBERED = 2**17  # affinities; the cache of an older one is long gone


class Router:
    """Chooses the least loaded of some replicas, and the first of those that tie."""

    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self._homes: OrderedDict[Hashable, int] = OrderedDict()

    @contextlib.contextmanager
    def place(self, affinity: Hashable = None, among: Sequence[int] | None = None) -> Iterator[int]:
        """The replica for one piece of work, which counts as its load until the block ends.

        Work with an `affinity` goes where that went last, if that is `among` those to choose from.
        """
        among = range(len(self._loads)) if among is None else among
        replica = self._homes.pop(affinity, None)
        if replica is None or replica not in among:
            replica = min(among, key=self._loads.__getitem__)
        if affinity is not None:
            self._homes[affinity] = replica
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        self._loads[replica] += 1
        try:
            yield replica
        finally:
            self._loads[replica] -= 1


class SamplerPool:
    """Several replicas as one sampler.

    All take their weights by the first one's inlet, as servers that were opened together can.
    """

    def __init__(self, replicas: Sequence[Sampler]) -> None:
        self.replicas = replicas
        self._router = Router(len(replicas))

    async def generate(self, request: Request) -> Completion:
        with self._router.place(request.affinity) as replica:
            return await self.replicas[replica].generate(request)

    async def abort(self, request_id: str | None = None, *, reset_cache: bool = True) -> list[str]:
        stopped = await asyncio.gather(
            *(replica.abort(request_id, reset_cache=reset_cache) for replica in self.replicas)
        )
        return [name for names in stopped for name in names]

    async def inlet(self, *, near: bool) -> Transport:
        return await self.replicas[0].inlet(near=near)

    async def load(self, weights: Weights, version: int) -> None:
        await asyncio.gather(*(replica.load(weights, version) for replica in self.replicas))

    async def sleep(self) -> None:
        await asyncio.gather(*(replica.sleep() for replica in self.replicas))

    async def wake(self, *, cache: bool) -> None:
        await asyncio.gather(*(replica.wake(cache=cache) for replica in self.replicas))
