"""One server as a sampler."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from treadle.protocol import Completion, Request, SamplerLost, StopReason, Transport, UserError, Weights
from treadle.rollout.job import Job, new_job
from treadle.rollout.sampler import check_shapes
from treadle.rollout.servers.adapter import Adapter, Capacity
from treadle.rollout.servers.client import Client, Refused
from treadle.rollout.servers.model import Outline
from treadle.rollout.servers.transports import Depot, ToServers

_RESET_SECONDS = 60
_ABORTS_BY_NAME = 40


@dataclass(eq=False)
class _Call:
    job: Job
    aborted: bool = False
    ended: asyncio.Future[StopReason | None] = field(default_factory=asyncio.Future)


class ServerSampler:
    """The server writes a response in segments, each under one version. The job decides where it ends.

    Args:
        sleeps: whether the server gives up its memory in `sleep`. Requests wait in any case.
    """

    def __init__(
        self, client: Client, adapter: Adapter, capacity: Capacity, model: Outline, depot: Depot, sleeps: bool
    ) -> None:
        self.url = client.url
        self._client = client
        self._adapter = adapter
        self._capacity = capacity
        self._model = model
        self._stop_ids = sorted(model.stop_ids)
        self._depot = depot
        self._sleeps = sleeps
        self._version = 0
        self._calls: dict[str, _Call] = {}
        self._flights: dict[_Call, tuple[str, asyncio.Future[None]]] = {}  # the segments at the server
        self._turn = asyncio.Lock()  # while it is held, no segment starts
        self._asleep = False
        self._freed: list[str] = []
        self._changed = asyncio.Event()

    async def generate(self, request: Request) -> Completion:
        if not all(image.png for image in request.images):
            raise ValueError("a server needs each image's `png`")
        job = new_job(request, self._calls, self._model.vocabulary, self._model.context)
        if job.limit > self._capacity.tokens:
            raise UserError(
                f"A prompt and its response may take {job.limit:,} tokens, and the server at {self.url} "
                f"holds {self._capacity.tokens:,}. Give it a longer context, or lower rollout.max_tokens."
            )
        call = self._calls[job.id] = _Call(job)
        reason: StopReason | None = None
        try:
            while not reason:
                if call.aborted:
                    reason = "aborted"
                elif self._asleep or self._turn.locked():
                    await self._changed.wait()
                else:
                    reason = await self._extend(call)
            return job.completion(reason)
        finally:  # a cancelled call has closed its connection, which ends it at the server
            del self._calls[job.id]
            call.ended.set_result(reason)

    async def abort(self, request_id: str | None = None, *, reset_cache: bool = True) -> list[str]:
        calls = [
            call for name, call in self._calls.items() if request_id in (None, name) and not call.aborted
        ]
        for call in calls:
            call.aborted = True
        self._announce()
        await self._recall(calls, everything=request_id is None)
        if calls:
            await asyncio.wait([call.ended for call in calls])
        if request_id is None and reset_cache:
            async with self._idle():
                if not self._asleep:
                    await self._reset_cache()
        return [call.job.id for call in calls if call.ended.result() == "aborted"]

    async def inlet(self, *, near: bool) -> Transport:
        return self._depot.inlet(near=near)

    async def load(self, weights: Weights, version: int) -> None:
        transport = weights.transport
        try:
            check_shapes(self._model.shapes, weights)
            if not isinstance(transport, ToServers):
                raise TypeError("a server takes weights only by the transport that its inlet gave")
            if transport.folder:
                await self._depot.written(transport)
            async with self._idle():
                if "weights" in self._freed:
                    raise RuntimeError("a sampler must wake before it loads")
                if transport.folder:
                    await self._adapter.read(transport.folder)
                else:
                    await self._adapter.receive(transport.order)
                    await self._depot.arrived(transport)
                if not self._asleep:  # else it has computed nothing since the last reset
                    await self._reset_cache()
                self._version = version
        except BaseException as error:  # the server may hold a mix of two versions
            self._depot.close()
            await self.close(f"A weight update of the server at {self.url} failed: {error!r}")
            raise

    async def sleep(self) -> None:
        async with self._idle():
            if not self._asleep:
                await self._reset_cache()
            self._asleep = True
            if self._sleeps and "weights" not in self._freed:
                if self._freed:  # servers free both parts together
                    await self._adapter.wake(cache=True)
                await self._adapter.sleep()
                self._freed = ["weights", "cache"]

    async def wake(self, *, cache: bool) -> None:
        if not self._asleep:
            return
        async with self._idle():
            while self._freed and (cache or self._freed[0] == "weights"):
                await self._adapter.wake(cache=self._freed.pop(0) == "cache")
            self._asleep = self._asleep and not cache

    async def close(self, reason: str) -> None:
        """Makes every request, running or later, raise `SamplerLost` with `reason`."""
        self._asleep = False
        self._announce()
        await self._client.close(reason)

    async def _extend(self, call: _Call) -> StopReason | None:
        job, version = call.job, self._version
        # SGLang aborts by prefix, so all names are equally long. Each segment has a seed of its own.
        name, seed = uuid.uuid4().hex, job.random.getrandbits(63)
        new = job.limit - len(job.tokens)
        self._flights[call] = (name, asyncio.Future())
        try:
            segment = await self._adapter.generate(
                name, job.tokens, new, job.sampling, seed, self._stop_ids, job.images, job.routed
            )
        except Refused as refusal:
            raise UserError(str(refusal)) from None
        finally:
            self._flights.pop(call)[1].set_result(None)
        if job.sampling.router_replay and segment.tokens:
            if segment.interrupted and segment.routes is None:
                return None  # SGLang forgets those of a request that waits for memory, so it is drawn again
            unrouted = len(job.tokens) + len(segment.tokens) - 1 - job.routed
            job.extend_routes(self._model.routes(segment.routes, unrouted))
        for token, logp in zip(segment.tokens, segment.logp, strict=True):
            if not math.isfinite(logp):
                raise FloatingPointError("the model's logits are not finite")
            job.append(token, logp, version)
            if reason := job.stop_reason(self._model.stop_ids, self._model.tokenizer.decode):
                return reason
        if job.images and job.images[0].placeholder in segment.tokens:
            return "length"  # in a further segment, the server would take it for another image
        return None if segment.tokens or segment.interrupted else "length"

    async def _recall(self, calls: list[_Call], *, everything: bool) -> None:
        """Takes back their segments. It asks until they are back, since an abort can overtake a request.

        SGLang heeds a name only once, so in the end this asks for all. The others go on in new segments.
        """
        tries = 0
        while flights := dict(self._flights[call] for call in calls if call in self._flights):
            await self._adapter.abort(None if everything or tries >= _ABORTS_BY_NAME else list(flights))
            tries += 1
            await asyncio.wait(flights.values(), timeout=0.05)

    @contextlib.asynccontextmanager
    async def _idle(self) -> AsyncIterator[None]:
        """Inside, no request is at the server. Afterwards they go on."""
        try:
            async with self._turn:
                await self._recall(list(self._flights), everything=True)
                yield
        finally:
            self._announce()

    async def _reset_cache(self) -> None:
        deadline = time.monotonic() + _RESET_SECONDS
        while not await self._adapter.reset_cache():
            if time.monotonic() > deadline:
                raise SamplerLost(f"The server at {self.url} stays too busy to reset its prefix cache.")
            await self._adapter.abort(None)
            await asyncio.sleep(0.01)

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
