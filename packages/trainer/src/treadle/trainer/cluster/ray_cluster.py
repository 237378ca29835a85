"""Starts the workers as Ray actors, and stands in for each of them in the controller."""

import asyncio
import contextlib
import functools
import itertools
import os
import site
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, cast

import ray
import torch.distributed as dist

import treadle
from treadle.protocol import SamplerLost, UserError
from treadle.trainer import shipping
from treadle.trainer.batching import Group
from treadle.trainer.cluster.mail import Inbox, Parcel
from treadle.trainer.cluster.ranks import Cluster, RankLost, Ranks
from treadle.trainer.cluster.ray_host import Host
from treadle.trainer.cluster.ray_placement import Place, reserve
from treadle.trainer.cluster.worker import Worker
from treadle.trainer.config import RolloutOptions, RunConfig
from treadle.trainer.tasks import all_of

_RemoteHost = ray.remote(max_concurrency=100_000, enable_task_events=False)(Host)


@contextlib.asynccontextmanager
async def ray_cluster(
    config: RunConfig,
    deadline: float | None,
    say: Callable[[str], None],
    meanwhile: Callable[[], Awaitable[object]] | None,
) -> AsyncIterator[Cluster]:
    """`meanwhile` runs while the workers' processes import their libraries."""
    async with reserve(config, deadline, say) as places, contextlib.AsyncExitStack() as cleanup:
        neighbours = Counter(place.node for role in places.values() for place in role)
        alone = len(neighbours) == 1
        pack = functools.cache(lambda source: ray.put(source.pack()))

        def launch(role: str, index: int) -> _Remote:
            remote = _Remote(role, index, places[role][index], alone, config.cluster.timeout)
            cleanup.callback(remote.kill)
            return remote

        launched = {role: [launch(role, index) for index in range(len(own))] for role, own in places.items()}
        if meanwhile:
            try:
                await meanwhile()
            except UserError:  # a worker that is ended while it imports would print a traceback
                await all_of(remote.ask("missing", []) for own in launched.values() for remote in own)
                raise
        common, sources = config.for_workers(), shipping.sources_of(config)

        async def start(remote: _Remote) -> _Remote:
            cleanup.callback(asyncio.create_task(remote.keep_watch()).cancel)
            for source in await remote.ask("missing", sources):
                await remote.ask("unpack", source, pack(source))
            remote.devices = await remote.ask("start", Worker, common, neighbours[remote.place.node])
            return remote

        async def start_role(role: str) -> list[_Remote]:
            remotes = await all_of(map(start, launched[role]))
            if role != "sampler":
                meeting = await remotes[0].ask("listen")
                await all_of(r.ask("join", meeting, rank, len(remotes)) for rank, r in enumerate(remotes))
            return remotes

        async def replace_sampler(index: int) -> Worker:
            samplers[index].kill()
            samplers[index] = await start(launch("sampler", index))
            return cast(Worker, samplers[index])

        roles = dict(zip(places, await all_of(map(start_role, places)), strict=True))
        samplers = roles.pop("sampler", None) or _beside_ranks(roles["actor"], config.sampler)
        yield Cluster(
            {role: Ranks(cast(list[Worker], remotes)) for role, remotes in roles.items()},
            cast(list[Worker], list(samplers)),
            replace_sampler if config.cluster.samplers else None,
            ray.put,
        )
        await all_of(remote.close() for remote in {*samplers, *itertools.chain(*roles.values())})


def _environment(place: Place) -> dict[str, Any]:
    """What a worker's process needs from its very start."""
    # Ray's threads would get heaps of their own before `tune_heap` could forbid it.
    variables = {} if place.accelerator else {"MALLOC_ARENA_MAX": "1"}
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    if paths := [parent for path in treadle.__path__ if (parent := str(Path(path).parent)) not in installed]:
        # A checkout, such as Bazel's, serves the nodes that see it.
        variables["PYTHONPATH"] = os.pathsep.join([*paths, "${PYTHONPATH}"])
    return {"env_vars": variables} if variables else {}


def _beside_ranks(ranks: Sequence["_Remote"], options: RolloutOptions | None) -> list["_Remote"]:
    """A sampler that spans several devices lives with the first of their ranks."""
    if options is None:
        return []
    if options.external:
        return [ranks[0]]
    size = options.devices
    for first in range(0, len(ranks), size):
        span = ranks[first : first + size]
        if len(span) < size or len({rank.place.node for rank in span}) > 1:
            raise UserError(
                f"cluster.workers: a sampler takes {size} devices of one node, so each node needs a multiple "
                f"of {size} ranks. Change it, or give the samplers their own devices with cluster.samplers."
            )
        span[0].devices = [device for rank in span for device in rank.devices]
    return list(ranks[::size])


class _Remote:
    """Has the methods of `Worker`. If its process dies or stops answering, they raise that it is lost."""

    def __init__(self, role: str, index: int, place: Place, alone: bool, timeout: float) -> None:
        self.place = place
        self.devices: list[str] = []
        self._name = f"{role} worker {index}"
        self._lost: type[Exception] = SamplerLost if role == "sampler" else RankLost
        self._timeout = timeout
        self._silent = False
        self._actor = _RemoteHost.options(**place.options, runtime_env=_environment(place)).remote(
            alone, str(Path.cwd())
        )
        self._inbox = Inbox(functools.partial(self.ask, "take"), self._collect)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self.ask, "call", method)

    async def open_sampler(self, *args: Any) -> None:
        await self.ask("call", "open_sampler", *args, self.devices or None)

    async def play(self, *args: Any) -> Group:
        return await self._inbox.play(*args)

    async def ask(self, method: str, *args: Any) -> Any:
        return await self._result(getattr(self._actor, method).remote(*args))

    async def close(self) -> None:
        with contextlib.suppress(self._lost):
            await self.ask("close")

    def kill(self) -> None:
        self._inbox.close(self._lost(f"{self._name} was ended."))
        ray.kill(self._actor)

    async def _collect(self) -> tuple[Parcel, Any]:
        parcel, bulk = self._actor.collect.options(num_returns=2).remote()
        return await self._result(parcel), bulk

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except asyncio.CancelledError:
            if ray.is_initialized():  # or else this would start another instance
                ray.cancel(reference)
            raise
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, UserError | SamplerLost | OSError):
                raise cause from None
            # gloo's errors have no class of their own.
            if self._lost is RankLost and (isinstance(cause, dist.DistError) or "gloo/" in str(cause)):
                raise RankLost(
                    f"A collective call failed in {self._name}, or it waited for another rank longer than "
                    f"cluster.timeout ({self._timeout:g} s): {cause}"
                ) from None
            if isinstance(cause, ray.exceptions.ObjectLostError):
                raise RankLost(f"{self._name} lost rows with the node that held them.") from None
            raise
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise UserError(
                    f"cluster: {self._name} cannot start. Is treadle on its node?\n{error}"
                ) from None
            why = (
                f"gave no sign of life for cluster.timeout ({self._timeout:g} s)" if self._silent else "died"
            )
            detail = "" if self._silent else f" {str(error).splitlines()[-1][:300]}"
            raise self._lost(f"The process of {self._name} {why}.{detail}") from None

    async def keep_watch(self) -> None:
        patience = max(self._timeout, 600)  # at first it has to be placed, and to import
        try:
            while True:
                await asyncio.wait_for(self._actor.ping.remote(), patience)
                patience = self._timeout
                await asyncio.sleep(min(self._timeout, 30))
        except TimeoutError:
            self._silent = True
            ray.kill(self._actor)
        except ray.exceptions.RayError:
            pass  # the next call reports it
