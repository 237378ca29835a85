"""The native sampler's face: requests come and go on the event loop, and steps run off it."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.engines import models
from treadle.protocol import (
    Broadcast,
    Bucket,
    Completion,
    Request,
    SameProcess,
    StopReason,
    Transport,
    UserError,
    Weights,
    listening_store,
    on_compute_thread,
    option,
)
from treadle.rollout.job import Job, new_job
from treadle.rollout.native.drawing import draw
from treadle.rollout.native.padded import PaddedDecoder
from treadle.rollout.native.paged import PagedDecoder
from treadle.rollout.native.weights import WeightStore, repack
from treadle.rollout.sampler import check_shapes

_CACHE_SHARE = 0.3  # of the free memory, unless the options give a size


@dataclass(frozen=True, kw_only=True)
class NativeOptions:
    """The limits of the native sampler. Requests past them wait their turn."""

    max_sequences: int = option(256, "The most responses that are generated at once.", ge=1)
    cache_tokens: int | None = option(
        None, "The size of the native KV cache; null fits it to the free memory.", ge=3
    )


class Decoder(Protocol):
    def step(self, jobs: Sequence[Job]) -> tuple[list[Job], Tensor]:
        """Works on the unfinished `jobs`, oldest first. Returns those with next-token logits, and these."""

    def reset(self, *, free: bool = False) -> None:
        """Forgets all that it has computed. With `free`, it also gives up the memory."""


class NativeSampler:
    """A `Sampler` with continuous batching, in this process.

    Args:
        longest: the most tokens in a prompt and its response, if known. It saves cache memory.
        host: the address at which an engine in another process reaches this one.
        tokenizer: the model's, if it is loaded already.
    """

    def __init__(
        self,
        model: models.ModelOptions,
        options: NativeOptions | None = None,
        *,
        longest: int | None = None,
        device: torch.device | None = None,
        host: str = "127.0.0.1",
        tokenizer: Any = None,
    ) -> None:
        self._host = host
        self._meeting: torch.distributed.TCPStore | None = None
        self._options = options or NativeOptions()
        self._device = device or models.default_device()
        eager_cpu = self._device.type == "cpu" and not model.compile
        freezes = eager_cpu and not model.has_adapter
        prepare = repack if freezes else models.take_over_linears if eager_cpu else None
        self._model = models.load_model(model, self._device, prepare)
        self._store = WeightStore(self._model, adapter=model.has_adapter)
        self._model.requires_grad_(False)
        self._shares_base = model.has_adapter  # with engines, so it is neither repacked nor moved
        self._tokenizer = tokenizer or models.load_tokenizer(model)
        self._stop_ids = models.stop_ids(self._model, self._tokenizer)
        self._vocabulary = self._model.get_input_embeddings().weight.shape[0]
        self._context = models.context_length(self._model.config)
        self.cache_tokens = self._options.cache_tokens or self._fitting_cache(longest or self._context)
        compiled = models.compiles(model, self._model)
        self._decoder = self._new_decoder(compiled=compiled)
        if compiled:
            models.compile_blocks(self._model)
        if freezes:
            self._store.freeze_linears(self._trial)
        else:
            self._trial()  # takes the cache's memory, before the engines plan theirs

        self._version = 0
        self._jobs: dict[str, tuple[Job, asyncio.Future[Completion]]] = {}  # oldest first
        self._driver: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()  # held for a step or a change of weights
        self._lent: SameProcess | None = None  # given out by `inlet`, with the turn
        self._asleep = False
        self._stale = False  # the next step starts from an empty cache

    async def generate(self, request: Request) -> Completion:
        job = self._new_job(request)
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._jobs[job.id] = (job, result)
        self._start()
        try:
            return await result
        finally:
            self._finish(job, "aborted")  # if the caller was cancelled

    async def abort(self, request_id: str | None = None, *, reset_cache: bool = True) -> list[str]:
        ids = [name for name in (self._jobs if request_id is None else [request_id]) if name in self._jobs]
        for name in ids:
            self._finish(self._jobs[name][0], "aborted")
        self._stale = self._stale or (request_id is None and reset_cache)
        return ids

    async def inlet(self, *, near: bool) -> Transport:
        if near:
            # The sender then writes the weights itself, so no step may run from now until `load` has ended.
            if self._lent is None:
                await self._turn.acquire()
            self._lent = SameProcess(self._write)
            return self._lent
        self._meeting = self._meeting or listening_store(self._host)
        return Broadcast(self._host, self._meeting.port, self._device.type)

    async def load(self, weights: Weights, version: int) -> None:
        if self._lent is None:
            await self._turn.acquire()
        self._lent = None
        try:
            check_shapes(self._store.shapes, weights)
            async for bucket in weights.transport.receive():
                await on_compute_thread(self._write, bucket)
            self._version = version
        finally:
            self._turn.release()

    async def sleep(self) -> None:
        async with self._turn:
            self._asleep = True
            await on_compute_thread(self._decoder.reset, free=True)
            if not self._shares_base:
                await on_compute_thread(self._model.cpu)

    async def wake(self, *, cache: bool) -> None:
        async with self._turn:
            await on_compute_thread(self._model.to, self._device)
            self._asleep = self._asleep and not cache
        self._start()

    def _write(self, bucket: Bucket) -> None:
        # On the CPU, training can use the cache's memory meanwhile. A CUDA graph needs it to stay.
        self._decoder.reset(free=self._device.type == "cpu")
        self._store.write(bucket)

    def _new_job(self, request: Request) -> Job:
        job = new_job(request, self._jobs, self._vocabulary, self._context)
        if request.images:
            if not (models.takes_images(self._model.config) and models.packs(self._model)):
                raise UserError(f"The native sampler cannot give images to {type(self._model).__name__}.")
            marked = models.mark_images(np.array(job.tokens), request.images)
            job.tokens = marked.tolist()
            job.positions = models.grid_positions(
                np.pad(marked, (0, job.limit - len(marked))), request.images
            )
        if request.sampling.router_replay:
            models.routers_of(self._model, needed_by="rollout.router_replay")
        if job.limit > self.cache_tokens:
            raise UserError(
                f"A prompt and its response may take {job.limit:,} tokens, and the KV cache holds "
                f"{self.cache_tokens:,}. Raise rollout.cache_tokens, or lower rollout.max_tokens."
            )
        return job

    def _start(self) -> None:
        # The task first runs after all callers that are ready now, so they share the first step.
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        while True:
            async with self._turn:
                if self._asleep or not self._jobs:
                    return
                jobs = [job for job, _ in itertools.islice(self._jobs.values(), self._options.max_sequences)]
                stale, self._stale = self._stale, False
                try:
                    for job, token, logp in await on_compute_thread(self._step, jobs, stale):
                        if self._is_running(job):  # it may have been aborted meanwhile
                            job.append(token, logp, self._version)
                            if reason := job.stop_reason(self._stop_ids, self._tokenizer.decode):
                                self._finish(job, reason)
                except Exception as error:
                    self._decoder.reset()
                    for job in jobs:
                        self._finish(job, error)

    @torch.inference_mode()
    def _step(self, jobs: list[Job], stale: bool) -> list[tuple[Job, int, float]]:
        if stale:
            self._decoder.reset()
        ready, logits = self._decoder.step(jobs)
        return list(zip(ready, *draw(logits, ready), strict=True)) if ready else []

    def _is_running(self, job: Job) -> bool:
        return job.id in self._jobs and self._jobs[job.id][0] is job

    def _finish(self, job: Job, outcome: StopReason | Exception) -> None:
        if not self._is_running(job) or (result := self._jobs.pop(job.id)[1]).cancelled():
            return
        if isinstance(outcome, Exception):
            result.set_exception(outcome)
        else:
            result.set_result(job.completion(outcome))

    def _new_decoder(self, *, compiled: bool) -> Decoder:
        pass_tokens = max(2048 if self._device.type == "cpu" else 16384, self._options.max_sequences)
        if models.packs(self._model):
            return PagedDecoder(self._model, self.cache_tokens, pass_tokens, compiled=compiled)
        return PaddedDecoder(self._model, self.cache_tokens, pass_tokens)

    def _fitting_cache(self, longest: int | None) -> int:
        fitting = int(
            _CACHE_SHARE * models.free_memory(self._device) / models.cache_bytes_per_token(self._model)
        )
        return min(fitting, self._options.max_sequences * longest) if longest else fitting

    @torch.inference_mode()
    def _trial(self) -> None:
        """Runs a prompt and one more token, which some models treat differently."""
        job = Job(Request(models.probe_tokens(self._model, 2).tolist()), limit=3)
        try:
            for _ in range(2):
                self._decoder.step([job])
                job.append(job.tokens[0], 0.0, 0)
        finally:
            self._decoder.reset()
