"""The pool of samplers: it routes groups, hands out weights, and replaces a sampler that is lost."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from treadle.protocol import SamplerLost, Sampling
from treadle.rollout import Router
from treadle.trainer.batching import Group
from treadle.trainer.cluster.ranks import Cluster, Ranks
from treadle.trainer.cluster.worker import Worker, hand_over
from treadle.trainer.config import Config, Needs
from treadle.trainer.data import Inputs, Prompt
from treadle.trainer.tasks import all_of


class Samplers:
    """A group's episodes all run on one worker, beside the cache of their prompt."""

    def __init__(self, config: Config, cluster: Cluster, warn: Callable[[str], None]) -> None:
        self._config = config
        self._cluster = cluster
        self._warn = warn
        self._ranks = cluster.ranks["actor"] if config.trains else Ranks([])
        self._workers = list(cluster.samplers)
        self._router = Router(len(self._workers))
        self._live: list[int] = []  # those that have the current weights
        self._losses: Counter[int] = Counter()  # in this step
        self._lives = [0] * len(self._workers)
        self._revivals: dict[int, asyncio.Task[None]] = {}
        self._given_up = ""
        self._sleeps = False
        self._version = 0

    async def start(self, inputs: Inputs) -> None:
        self._setup = self._cluster.share(inputs.tokenizer), inputs.longest
        await all_of(map(self._start, range(len(self._workers))))
        if self._config.trains and not self._cluster.replace_sampler:
            device, _ = await self._ranks.workers[0].describe()
            self._sleeps = self._config.rollout.sleeps(device)

    async def aclose(self) -> None:
        for task in self._revivals.values():
            task.cancel()
        await asyncio.gather(*self._revivals.values(), return_exceptions=True)

    async def play(
        self, group: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> Group:
        """If its sampler is lost, the group begins again on another."""
        while True:
            await self._any_live()
            with self._router.place(among=self._live) as index:
                life = self._lives[index]
                try:
                    return await self._workers[index].play(group, prompt, samplings, seed, needs)
                except SamplerLost as loss:
                    if life == self._lives[index]:  # else another call has noticed it already
                        self._lose(index, loss)

    async def publish(self, version: int) -> None:
        """Gives all the actor's weights. Episodes that are running go on with them."""
        async with self._ranks.turn:
            self._version = version
            self._losses = Counter({index: n for index, n in self._losses.items() if index not in self._live})
            await self._give_room_back()
            for index, loss in (await self._send(self._live)).items():
                self._lose(index, loss)

    async def make_room(self) -> None:
        """Puts samplers to sleep until the next `publish`, if the engines need their memory."""

        async def sleep(index: int) -> None:
            try:
                await self._workers[index].make_room()
            except SamplerLost as loss:
                self._lose(index, loss)

        if self._sleeps:
            await all_of(map(sleep, self._live))

    async def _give_room_back(self) -> None:
        """Before a server wakes or starts. All ranks take part, since one server may span their devices."""
        if self._sleeps:
            await self._ranks.together(rank.free_unused() for rank in self._ranks.workers)

    async def _start(self, index: int) -> None:
        self._live.append(index)
        try:
            await self._open(index)
        except SamplerLost as loss:
            self._lose(index, loss)

    async def _open(self, index: int) -> None:
        await self._workers[index].open_sampler(*self._setup)
        if not self._config.trains:
            await self._workers[index].load_stored()

    async def _any_live(self) -> None:
        while True:
            for task in self._revivals.values():
                if task.done():
                    task.result()
            if self._live:
                return
            running = [task for task in self._revivals.values() if not task.done()]
            if not running:
                raise SamplerLost(self._given_up)
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    async def _send(self, indices: Sequence[int]) -> dict[int, SamplerLost]:
        """In each round the ranks gather the weights once, and each sends them to one sampler."""
        ranks, lost = self._ranks.workers, {}

        async def deliver(rank: Worker, index: int | None) -> None:
            if index is None:
                await rank.send(None)
                return
            sampler, version = self._workers[index], self._version
            try:
                await (
                    rank.publish(version)
                    if sampler is rank
                    else hand_over(rank, sampler, version, near=False)
                )
            except SamplerLost as loss:
                lost[index] = loss

        stride = 1 if self._cluster.replace_sampler else len(ranks) // len(self._workers)
        queues: list[list[int]] = [[] for _ in ranks]
        for index in indices:
            queues[index * stride % len(ranks)].append(index)
        while any(queues):
            await self._ranks.together(
                map(deliver, ranks, [queue.pop(0) if queue else None for queue in queues])
            )
        return lost

    def _lose(self, index: int, loss: SamplerLost) -> None:
        if index in self._live:
            self._live.remove(index)
            self._lives[index] += 1
            self._revivals[index] = asyncio.create_task(self._revive(index, loss))

    async def _revive(self, index: int, loss: SamplerLost) -> None:
        limit = self._config.cluster.max_restarts
        self._losses[index] += 1
        if self._losses[index] > limit:
            self._given_up = f"Sampler {index} is lost, and cluster.max_restarts ({limit}) is used up: {loss}"
            if self._live:
                self._warn(f"The others go on. {self._given_up}")
            return
        self._warn(f"Sampler {index} is lost, and is being replaced: {loss}")
        try:
            if self._cluster.replace_sampler:
                self._workers[index] = await self._cluster.replace_sampler(index)
            await self._give_room_back()
            await self._open(index)
            async with self._ranks.turn:
                if self._config.trains and (lost := await self._send([index])):
                    raise lost[index]
                self._live = sorted([*self._live, index])
        except SamplerLost as again:
            await self._revive(index, again)
