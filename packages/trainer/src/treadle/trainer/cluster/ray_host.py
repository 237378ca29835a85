"""The Ray actor around a `Worker`."""

import contextlib
import datetime
import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import ray
import torch.distributed as dist

from treadle.engines import models
from treadle.protocol import DataProto, listening_store, on_compute_thread
from treadle.trainer import shipping
from treadle.trainer.cluster.mail import Outbox, Parcel
from treadle.trainer.cluster.references import resolved
from treadle.trainer.cluster.worker import Worker
from treadle.trainer.config import RunConfig
from treadle.trainer.warming import warm_heap

_LOOPBACK = "127.0.0.1"


class Host:
    """It gets the user's files, then makes its worker, and if that is a rank joins the others.

    Args:
        alone: whether all workers are on this node, so that nothing need listen beyond loopback.
        directory: the controller's, which relative paths start at.
    """

    def __init__(self, alone: bool, directory: str) -> None:
        self._address = _LOOPBACK if alone else ray.util.get_node_ip_address()
        self._copies = Path(tempfile.gettempdir(), f"treadle-{secrets.token_hex(8)}")
        with contextlib.suppress(OSError):
            os.chdir(directory)

    async def ping(self) -> None:
        pass

    async def missing(self, sources: Sequence[shipping.Source]) -> list[shipping.Source]:
        return [source for source in sources if not source.use_in_place()]

    async def unpack(self, source: shipping.Source, files: dict[str, bytes]) -> None:
        self._copies.mkdir(0o700, exist_ok=True)
        source.use_copy(files, self._copies)

    async def start(self, make: type[Worker], config: RunConfig, neighbours: int) -> list[str]:
        """Returns the ids of its accelerators. `neighbours` counts the workers on this node."""
        models.share_host(neighbours)
        # Left alone, gloo takes the address of the host's name, which is often one that no other node has.
        # NCCL chooses well among the networks between nodes, and servers by URL may be on other nodes.
        alone = self._address == _LOOPBACK and not (config.sampler and config.sampler.external)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(found.address == self._address for found in addresses):
                for library in ("GLOO", "NCCL") if alone else ("GLOO",):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
        self._timeout = datetime.timedelta(seconds=config.cluster.timeout)
        self._worker = make(shipping.relocated(config), host=self._address)
        self._outbox = Outbox(self._worker)
        warm_heap(config, in_worker=True)
        return [name for names in ray.get_runtime_context().get_accelerator_ids().values() for name in names]

    async def close(self) -> None:
        await self._worker.aclose()
        shutil.rmtree(self._copies, ignore_errors=True)

    async def listen(self) -> tuple[str, int]:
        self._meeting = listening_store(self._address)
        return self._address, self._meeting.port

    async def join(self, meeting: tuple[str, int], rank: int, ranks: int) -> None:
        def join() -> None:
            backend = models.collectives(models.default_device())
            store = dist.TCPStore(*meeting, timeout=self._timeout)
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=self._timeout)

        await on_compute_thread(join)

    async def call(self, method: str, *args: Any) -> Any:
        whole = [await resolved(arg) if isinstance(arg, DataProto) else arg for arg in args]
        return await getattr(self._worker, method)(*whole)

    async def take(self, requests: bytes) -> None:
        self._outbox.take(requests)

    async def collect(self) -> tuple[Parcel, DataProto]:
        return await self._outbox.collect()
