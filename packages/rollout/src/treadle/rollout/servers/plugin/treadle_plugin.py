"""What treadle runs inside a server's workers. It needs only torch, since it runs in the server's Python.

The engine and the workers meet in a store that the sampler keeps. For each bucket of an update the engine
posts a note, which says what the bucket holds and where its bytes are. Nothing is ever unpickled.
"""

import contextlib
import datetime
import itertools
import json
import logging
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

logger = logging.getLogger(__name__)

_TIMEOUT = datetime.timedelta(minutes=30)


class Link(NamedTuple):
    """The address of a store. Closing the store releases all who wait in it."""

    host: str
    port: int
    name: str  # a port may be used again
    workers: int


class Channel:
    """One process's end of a link."""

    def __init__(self, link: Link, *, sender: bool) -> None:
        self.link = link
        # This tells at once that the store is gone, where torch would go on trying, and print stack traces.
        self._probe = socket.create_connection((link.host, link.port), timeout=60)
        self._probe.setblocking(False)
        self.store = dist.TCPStore(link.host, link.port, timeout=datetime.timedelta(minutes=1))
        self.store.set_timeout(_TIMEOUT)
        self.rank = 0 if sender else self.store.add("ranks", 1)
        self._group: Any = None
        self._device = torch.device("cpu")

    @property
    def alive(self) -> bool:
        try:
            return bool(self._probe.recv(1))  # the store sends nothing, so this can only find the end
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def acknowledge(self, key: str) -> None:
        if self.store.add(f"{key}/count", 1) == self.link.workers:
            self.store.set(f"{key}/all", "")

    def join(self, device: torch.device) -> torch.device:
        """Makes the process group, once. Returns the device whose tensors it carries."""
        if self._group is not None:
            return self._device
        size = self.link.workers + 1
        nccl: Any = dist.ProcessGroupNCCL if device.type == "cuda" else None
        mine = [nccl.get_runtime_nccl_version(), _uuid(device)] if nccl else [None, None]
        self.store.set(f"device/{self.rank}", json.dumps(mine))
        ends = [json.loads(self.store.get(f"device/{rank}")) for rank in range(size)]
        store = dist.PrefixStore("group", self.store)
        # NCCL refuses two ranks on one GPU, and ranks whose versions of it differ.
        if len({gpu for _, gpu in ends}) == size and all(version == ends[0][0] for version, _ in ends):
            self._group, self._device = nccl(store, self.rank, size, _TIMEOUT), device
            return device
        if device.type == "cuda":
            logger.warning(
                "Weights go through host memory: NCCL cannot join these versions and GPUs: %s", ends
            )
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = (
            _TIMEOUT,
            [gloo.create_device(hostname=self._probe.getsockname()[0])],
        )
        self._group = gloo(store, self.rank, size, options)
        return self._device

    def broadcast(self, data: Tensor) -> None:
        work = self._group.broadcast(data, 0)
        while not work.is_completed():  # NCCL would wait out its timeout for a rank that has died
            if not self.alive:
                raise ConnectionError("the sampler has given up this update")
            time.sleep(0.001)
        work.wait()

    def close(self) -> None:
        _channels.pop(self.link, None)
        self._probe.close()
        if self._device.type == "cuda":
            self._group.abort()
        self._group = None


_channels: dict[Link, Channel] = {}


@contextlib.contextmanager
def channel_of(link: Link, *, sender: bool) -> Iterator[Channel]:
    """A channel lasts from one update to the next, until an update fails or its store is gone."""
    if link not in _channels:
        for old in [channel for channel in _channels.values() if not channel.alive]:
            old.close()
        _channels[link] = Channel(link, sender=sender)
    channel = _channels[link]
    try:
        yield channel
    except BaseException:
        channel.close()
        raise


def share_cuda(data: Tensor) -> dict[str, Any]:
    """A CUDA IPC handle to the bytes `data`, for one process to open."""
    _, *handle = data.untyped_storage()._share_cuda_()
    parts = [part.hex() if isinstance(part, bytes) else part for part in handle]
    return {"gpu": _uuid(data.device), "handle": parts}


def _open_cuda(shared: dict[str, Any]) -> Tensor:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    (gpu,) = (gpu for gpu in gpus if _uuid(gpu) == shared["gpu"])
    handle = [bytes.fromhex(part) if isinstance(part, str) else part for part in shared["handle"]]
    storage = torch.UntypedStorage._new_shared_cuda(gpu.index, *handle)
    return torch.empty(0, dtype=torch.uint8, device=gpu).set_(storage)


def _uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def receive(order: str, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The tensors of one update, in memory of their own, since a server may keep them for a while.

    A failure only ends it early, because an exception would take the server down. The sampler sees that the
    end was not acknowledged.
    """
    link, update = json.loads(order)
    channel = None
    try:
        with channel_of(Link(*link), sender=False) as channel:
            for key in (f"{update}/{index}" for index in itertools.count()):
                if not (note := json.loads(channel.store.get(key))):
                    break
                data, start = _fetch(channel, key, note, device), 0
                for name, shape, dtype_name in note["layout"]:
                    dtype = getattr(torch, dtype_name)
                    end = start + torch.Size(shape).numel() * dtype.itemsize
                    yield name, data[start:end].view(dtype).view(shape)
                    start = end
            channel.acknowledge(f"{update}/end")
    except Exception:
        logger.exception("The weights did not all arrive.")
        if channel:
            with contextlib.suppress(dist.DistError):
                channel.store.set("failed", "")


def _fetch(channel: Channel, key: str, note: dict[str, Any], device: torch.device) -> Tensor:
    if "error" in note:
        raise RuntimeError(f"the engine failed: {note['error']}")
    if "file" in note:
        data = torch.frombuffer(bytearray(Path(note["file"]).read_bytes()), dtype=torch.uint8)
    elif "cuda" in note:
        data = _open_cuda(note["cuda"][channel.rank - 1]).to(device, copy=True)
        torch.cuda.synchronize(device)
    else:
        data = torch.empty(note["bytes"], dtype=torch.uint8, device=channel.join(device))
    channel.acknowledge(key)  # shared bytes may now go, and a broadcast may now start
    if "bytes" in note:
        channel.broadcast(data)
    return data.to(device)


def load_into_sglang(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """For `--custom-weight-loader`. The order comes as the name of an empty tensor."""
    model.load_weights(receive(named_tensors[0][0], next(model.parameters()).device))


class VllmWorker:
    """For `--worker-extension-cls`, which makes it a base class of the worker."""

    def treadle_load(self: Any, order: str) -> None:
        self.reload_weights(weights_iterator=receive(order, self.device))

    def treadle_set_up(self: Any) -> None:
        """Makes the processed log-probs those after temperature and before top-p and top-k."""
        if self.speculative_config:
            raise ValueError("speculative decoding gives log-probs of another meaning")
        sampler = self.model_runner.sampler
        if sampler is None:  # an early stage of a pipeline
            return

        def sample(logits: Tensor, batch: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            # The second model runner passes each row's request, and the first the settings of all rows.
            by_request = isinstance(batch, Tensor)
            temperature = sampler.sampling_states.temperature.gpu[batch] if by_request else batch.temperature
            scaled = logits.float()
            if temperature is not None:
                scaled = scaled / temperature.where(temperature >= 1e-5, 1.0)[:, None]
            logp = scaled.log_softmax(-1)  # first, because sampling overwrites the logits
            return type(sampler).sample(sampler, logits, batch, *args, **kwargs)[0], logp

        sampler.sample = sample
