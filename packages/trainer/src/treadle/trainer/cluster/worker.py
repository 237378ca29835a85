"""`Worker`: what one process computes. The controller calls it directly, or through Ray."""

import asyncio
import contextlib
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from treadle.engines import Engine, EngineOptions, models
from treadle.protocol import (
    DataProto,
    Loss,
    Metrics,
    SamplerLost,
    Sampling,
    Transport,
    Weights,
    on_compute_thread,
)
from treadle.rollout import open_sampler
from treadle.trainer import storage
from treadle.trainer.batching import Group, as_group
from treadle.trainer.config import Config, Needs, RunConfig
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episodes
from treadle.trainer.heap import tune_heap

Role = str  # such as actor, critic or reference


class Worker:
    """One rank of some engines, or a sampler that plays and scores episodes, or both on one device.

    Args:
        player: by default, a sampler opens its own.
        host: the address at which other workers reach this one.
    """

    def __init__(self, config: RunConfig, player: Episodes | None = None, host: str = "127.0.0.1") -> None:
        self._config = config
        self._player = player
        self._host = host
        self._device = models.default_device()
        self._engines: dict[Role, Engine] = {}
        self._manifest: Weights | None = None  # the actor's shapes never change
        self._saves: dict[Role, Future[None]] = {}
        self._open = contextlib.AsyncExitStack()
        self._open_sampler = self._open.push_async_exit(contextlib.AsyncExitStack())
        self._asleep = False
        transformers.logging.disable_progress_bar()
        if self._device.type == "cpu":
            tune_heap()
            if (cpus := models.usable_cpus()) < torch.get_num_threads():  # torch sees no cgroup's quota
                torch.set_num_threads(cpus)

    async def aclose(self) -> None:
        await self._open.aclose()

    async def describe(self) -> tuple[torch.device, torch.dtype]:
        return self._device, models.compute_dtype(self._config.model.dtype, self._device)

    async def read(self, path: str) -> bytes:
        """A small file or URL, as this machine sees it."""
        return await asyncio.to_thread(storage.read, path)

    # Engines

    async def add_engine(self, role: Role, options: EngineOptions, settings: Mapping[str, Any]) -> None:
        """`settings` are the other arguments of `Engine`."""
        distributed = self._config.cluster.kind != "local"
        self._engines[role] = await on_compute_thread(
            Engine, options=options, device=self._device, distributed=distributed, **settings
        )

    async def infer(self, role: Role, batch: DataProto, outputs: Collection[str], top_k: int) -> DataProto:
        return await on_compute_thread(self._engines[role].infer, batch, outputs, top_k)

    async def update(self, role: Role, batch: DataProto, loss: Loss, lr: float | None) -> Metrics:
        return await on_compute_thread(self._engines[role].update, batch, loss, lr)

    async def evaluate(self, role: Role, batch: DataProto, loss: Loss) -> Metrics:
        return await on_compute_thread(self._engines[role].evaluate, batch, loss)

    async def place_optimizer(self, role: Role) -> None:
        await on_compute_thread(self._engines[role].place_optimizer)

    async def free_unused(self) -> None:
        """Torch keeps the memory of past activations, where no other process can use it."""
        if self._device.type != "cpu":
            await on_compute_thread(torch.get_device_module(self._device).empty_cache)

    async def begin_save(self, role: Role, path: str) -> None:
        self._saves[role] = await on_compute_thread(self._engines[role].save_in_background, path)

    async def end_save(self, role: Role) -> None:
        await asyncio.wrap_future(self._saves.pop(role))

    async def save(self, role: Role, path: str) -> None:
        await on_compute_thread(self._engines[role].save, path)

    async def load(self, role: Role, path: str, optimizer: bool) -> None:
        await on_compute_thread(self._engines[role].load, path, optimizer=optimizer)

    async def export(self, role: Role, path: str) -> None:
        if not storage.is_url(path):
            return await on_compute_thread(self._engines[role].export, Path(path))
        with tempfile.TemporaryDirectory() as folder:
            await on_compute_thread(self._engines[role].export, Path(folder))
            return await asyncio.to_thread(storage.upload, Path(folder), path)

    # Weights, from the actor to a sampler

    async def manifest(self, transport: Transport) -> Weights:
        self._manifest = self._manifest or self._engines["actor"].manifest(transport)
        return replace(self._manifest, transport=transport)

    async def send(self, weights: Weights | None) -> None:
        """All of the actor's ranks call this together; with None, one only helps to gather."""
        await on_compute_thread(self._engines["actor"].send, weights)

    async def inlet(self, near: bool) -> Transport:
        if self._asleep:
            await self._sampler.wake(cache=False)
        return await self._sampler.inlet(near=near)

    async def receive(self, weights: Weights, version: int) -> None:
        await self._sampler.load(weights, version)
        if self._asleep:
            await self._sampler.wake(cache=True)
            self._asleep = False

    async def publish(self, version: int) -> None:
        """From this worker's rank of the actor to its own sampler."""
        assert self._config.sampler
        await hand_over(self, self, version, near=not self._config.sampler.external)

    # The sampler

    async def open_sampler(self, tokenizer: Any, longest: int, devices: Sequence[str] | None = None) -> None:
        """It replaces the one that this worker has."""
        config = self._config
        assert isinstance(config, Config)
        await self._open_sampler.aclose()
        self._player = self._player or await self._open.enter_async_context(Episodes(config, tokenizer))
        await self._player.load_classifier(self._device)
        opening = open_sampler(
            config.model,
            config.rollout,
            longest=longest,
            device=self._device,
            logs=config.run.dir / "logs",
            devices=devices,
            host=self._host,
            routes=config.rollout.router_replay,
            tokenizer=tokenizer,
        )
        self._sampler, self._asleep = await self._open_sampler.enter_async_context(opening), False

    async def load_stored(self) -> None:
        """Where no engine publishes, this gives the sampler the weights in the model's files."""
        assert self._config.sampler
        if self._config.sampler.lacks_weights(self._config.model):
            from treadle.rollout.servers import load_stored  # the native sampler does without its HTTP client

            await load_stored(self._sampler, self._config.model, self._device)

    async def make_room(self) -> None:
        """The sampler sleeps until it gets new weights."""
        if not self._asleep:
            await self._sampler.sleep()
            self._asleep = True

    async def play(
        self, group: int, prompt: Prompt, samplings: Sequence[Sampling], seed: object, needs: Needs | None
    ) -> Group:
        """An episode for each of `samplings`. Without `needs` they are not for training."""
        assert self._player
        return as_group(await self._player.play(self._sampler, group, prompt, samplings, seed, needs), needs)


async def hand_over(sender: Worker, sampler: Worker, version: int, *, near: bool) -> None:
    """One rank's part in an update of the weights. Even if the sampler is lost, it helps to gather."""
    try:
        weights = await sender.manifest(await sampler.inlet(near))
    except SamplerLost:
        await sender.send(None)
        raise
    receiving = asyncio.ensure_future(sampler.receive(weights, version))
    sending = asyncio.ensure_future(sender.send(weights))
    try:
        await asyncio.wait([receiving, sending], return_when=asyncio.FIRST_EXCEPTION)
        if receiving.done() and not isinstance(receiving.exception(), SamplerLost):
            receiving.result()
        await sending
        await receiving
    finally:
        receiving.cancel()
        sending.cancel()
