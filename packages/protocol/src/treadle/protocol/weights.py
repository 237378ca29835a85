"""Weights on their way from an engine to a sampler."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Bucket = Mapping[str, Tensor]  # a layer's weight and bias are in the same one

BUCKET_BYTES = 2**28


class Transport(Protocol):
    """Carries one update. The engine sends while the sampler receives."""

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None: ...

    def receive(self) -> AsyncIterator[Bucket]: ...


@dataclass(frozen=True)
class Weights:
    """The manifest of one update: each tensor's shape under its transformers name, and its way."""

    shapes: Mapping[str, tuple[int, ...]]
    transport: Transport


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int = BUCKET_BYTES) -> Iterator[Bucket]:
    """Groups of at most `limit` bytes, or more if that keeps the tensors of one layer together."""
    bucket: dict[str, Tensor] = {}
    size, last_layer = 0, None
    for name, tensor in tensors:
        layer = name.rpartition(".")[0]
        if bucket and size + tensor.nbytes > limit and layer != last_layer:
            yield bucket
            bucket, size = {}, 0
        bucket[name], size, last_layer = tensor, size + tensor.nbytes, layer
    if bucket:
        yield bucket


def as_bytes(bucket: Bucket) -> tuple[list[tuple[str, torch.Size, str]], Tensor]:
    """The name, shape and type of each tensor, and all their bytes in that order."""
    entries = sorted(bucket.items(), key=lambda entry: -entry[1].itemsize)  # so that each is aligned
    layout = [(name, value.shape, str(value.dtype).removeprefix("torch.")) for name, value in entries]
    return layout, torch.cat([value.detach().reshape(-1).view(torch.uint8) for _, value in entries])


class SameProcess:
    """Lends the tensors themselves, so the sender leaves them alone until the load has ended.

    Args:
        write: takes each bucket at once instead, on the sender's thread, so that a sender which gathers its
            tensors never holds them all.
    """

    def __init__(self, write: Callable[[Bucket], None] | None = None) -> None:
        self._write = write
        self._tensors: Future[Bucket] = Future()

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._write:
            for bucket in buckets(tensors):
                self._write(bucket)
        self._tensors.set_result({} if self._write else dict(tensors))

    async def receive(self) -> AsyncIterator[Bucket]:
        yield await asyncio.wrap_future(self._tensors)
