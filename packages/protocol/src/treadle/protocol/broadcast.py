"""Sends weights to another process by a collective."""

import datetime
import functools
import json
import socket
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.protocol.compute import on_compute_thread
from treadle.protocol.errors import SamplerLost
from treadle.protocol.weights import BUCKET_BYTES, Bucket, as_bytes, buckets

_TIMEOUT = datetime.timedelta(minutes=30)


def listening_store(host: str) -> dist.TCPStore:
    """Where a process group meets, on a free port of `host`, where torch would bind all addresses."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@dataclass(frozen=True)
class Broadcast:
    """A process group of one sender and one receiver, which keeps a `listening_store` at `host` and `port`.

    The group is made at the first update, and serves all later ones.
    """

    host: str
    port: int
    device_type: str  # cuda takes NCCL; any other takes gloo, by way of the host's memory
    bucket_bytes: int = BUCKET_BYTES

    @property
    def _device(self) -> str:
        return "cuda" if self.device_type == "cuda" else "cpu"

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in buckets(tensors, self.bucket_bytes):
            layout, data = as_bytes(bucket)
            self._send(torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8))
            self._send(data)
            del data  # or else two buckets are held while the next is joined
        self._pass(0, torch.tensor([-1]))

    async def receive(self) -> AsyncIterator[Bucket]:
        while bucket := await on_compute_thread(self._receive_bucket):
            yield bucket

    def _receive_bucket(self) -> Bucket:
        if (layout := self._receive()) is None or (data := self._receive()) is None:
            return {}
        bucket, start = {}, 0
        for name, shape, dtype_name in json.loads(layout.cpu().numpy().tobytes()):
            dtype = getattr(torch, dtype_name)
            end = start + torch.Size(shape).numel() * dtype.itemsize
            bucket[name], start = data[start:end].view(dtype).view(shape), end
        return bucket

    def _send(self, data: Tensor) -> None:
        self._pass(0, torch.tensor([len(data)]))
        self._pass(0, data)

    def _receive(self) -> Tensor | None:
        size = int(self._pass(1, torch.tensor([0])))
        return None if size < 0 else self._pass(1, torch.empty(size, dtype=torch.uint8, device=self._device))

    def _pass(self, rank: int, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._device)
        try:
            store, group = _group(self, rank)
            work = group.broadcast(tensor, 0)
            # gloo notices that the other end has died, but NCCL would wait, and then end this process.
            while tensor.is_cuda and not work.is_completed():
                try:
                    store.check(["anything"])
                except RuntimeError:
                    group.abort()
                    raise
            work.wait()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise SamplerLost(f"a broadcast of the weights failed: {error}") from error
        return tensor


@functools.cache
def _group(link: Broadcast, rank: int) -> tuple[dist.Store, Any]:
    store = dist.TCPStore(link.host, link.port, timeout=datetime.timedelta(minutes=1))
    store.set_timeout(_TIMEOUT)
    if link.device_type != "cuda":
        return store, dist.ProcessGroupGloo(store, rank, 2, _TIMEOUT)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return store, dist.ProcessGroupNCCL(store, rank, 2, options)
