"""The engine's end of a weight update, and the store in which it meets the servers' workers."""

import asyncio
import contextlib
import functools
import json
import math
import os
import pickle
import shutil
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.engines.models import ModelOptions
from treadle.protocol import BUCKET_BYTES, Bucket, SamplerLost, UserError, as_bytes, buckets, listening_store
from treadle.rollout.backends import SamplerOptions
from treadle.rollout.servers.model import Outline
from treadle.rollout.servers.plugin.treadle_plugin import Channel, Link, channel_of, share_cuda

_LAG_SECONDS = 60


@dataclass(frozen=True)
class ToServers:
    """The transport of one update, to every worker of every server on `link`."""

    link: Link
    update: int
    way: str  # broadcast, ipc or disk
    folder: Path | None
    model: ModelOptions
    bucket_bytes: int

    @property
    def order(self) -> str:
        """What a worker needs to receive it."""
        return json.dumps([self.link, self.update])

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        rest = iter(tensors)
        try:
            with contextlib.ExitStack() as stack:
                with _reaching_servers():
                    channel = stack.enter_context(channel_of(self.link, sender=True))
                self._send(channel, rest)
        except SamplerLost:
            for _ in rest:  # the engine's other ranks take part in gathering each tensor
                pass
            raise

    def receive(self) -> AsyncIterator[Bucket]:
        raise TypeError("only the servers' workers receive these weights")

    def _send(self, channel: Channel, tensors: Iterator[tuple[str, Tensor]]) -> None:
        outline, posted = _outline(pickle.dumps(self.model)), 0
        try:
            for index, bucket in enumerate(map(outline.as_saved, buckets(tensors, self.bucket_bytes))):
                if self.folder:
                    own = {name: value.to("cpu", copy=True).contiguous() for name, value in bucket.items()}
                    safetensors.torch.save_file(own, self.folder / f"{index}.safetensors")
                else:
                    self._pass(channel, f"{self.update}/{index}", bucket)
                    posted += 1
        except Exception as error:
            with contextlib.suppress(torch.distributed.DistError):
                channel.store.set(f"{self.update}/{posted}", json.dumps({"error": repr(error)}))
            raise
        with _reaching_servers():
            channel.store.set(f"{self.update}/{posted}", "{}")

    def _pass(self, channel: Channel, key: str, bucket: Bucket) -> None:
        layout, data = as_bytes(bucket)
        with self._offer(data) as whereabouts, _reaching_servers():
            channel.store.set(key, json.dumps({"layout": layout, **whereabouts}))
            carrier = channel.join(data.device) if self.way == "broadcast" else None
            channel.store.wait([f"{key}/all"])
            if carrier:
                channel.broadcast(data.to(carrier))
            for used in (key, f"{key}/count", f"{key}/all"):
                channel.store.delete_key(used)

    @contextlib.contextmanager
    def _offer(self, data: Tensor) -> Iterator[dict[str, Any]]:
        if self.way == "broadcast":
            yield {"bytes": len(data)}
        elif data.device.type == "cuda":  # torch counts one reader for each handle
            yield {"cuda": [share_cuda(data) for _ in range(self.link.workers)]}
        else:
            with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing behind
                file.write(data.cpu().numpy().data)
                file.flush()
                yield {"file": f"/proc/{os.getpid()}/fd/{file.fileno()}"}


@functools.lru_cache(maxsize=1)
def _outline(pickled_options: bytes) -> Outline:
    return Outline(pickle.loads(pickled_options))


@contextlib.contextmanager
def _reaching_servers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError) as error:
        raise SamplerLost(
            f"The servers stopped taking weights, and their logs may say why. {error}"
        ) from error


class Depot:
    """Where one engine sends weights to all the servers that were opened together."""

    def __init__(self, model: ModelOptions, options: SamplerOptions, host: str, workers: int) -> None:
        self._model = model
        self._options = options
        if folder := options.weights_dir:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise UserError(f"rollout.weights_dir: cannot write to {folder}: {error.strerror}.") from None
        self._store: Any = listening_store(host)
        self._link = Link(host, self._store.port, uuid.uuid4().hex, workers)
        self._updates = 0
        self._folder: Path | None = None

    def inlet(self, *, near: bool) -> ToServers:
        self._remove_folder()
        self._updates += 1
        way = self._options.transport
        if way == "auto":
            way = "ipc" if near and not self._options.external else "broadcast"
        if self._options.weights_dir:  # a new name each time, which no network file system has cached
            self._folder = self._options.weights_dir / f"{self._link.name}-{self._updates}"
            self._folder.mkdir(parents=True)
        return ToServers(self._link, self._updates, way, self._folder, self._model, BUCKET_BYTES)

    async def written(self, transport: ToServers) -> None:
        """Waits until the engine has filled the folder."""
        if note := json.loads(await self._get(f"{transport.update}/0")):
            raise SamplerLost(f"The engine could not write the weights: {note['error']}")

    async def arrived(self, transport: ToServers) -> None:
        """Called once a server is done, so the rest are nearly. Raises unless every worker took it all."""
        await self._get(f"{transport.update}/end/all", deadline=time.monotonic() + _LAG_SECONDS)

    def close(self) -> None:
        self._store = None
        self._remove_folder()

    async def _get(self, key: str, deadline: float = math.inf) -> bytes:
        while self._store is not None and not self._store.check(["failed"]) and time.monotonic() < deadline:
            if self._store.check([key]):
                return self._store.get(key)
            await asyncio.sleep(0.002)
        raise SamplerLost(
            f"The weights did not all arrive from {self._link.host}. The servers' logs say why."
        )

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
