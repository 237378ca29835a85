"""The processes that run one engine together, and their groups."""

import contextlib
import datetime
import functools
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.engines.models import share_host
from treadle.engines.options import EngineOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Some ranks, this one among them. By default it is alone."""

    size: int = 1
    rank: int = 0  # within the group
    handle: Any = None  # torch's process group

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """When the block fails on one rank, it raises `OSError` on the others."""
        try:
            yield
        except Exception as error:
            self.gather(repr(error))
            raise
        for rank, reason in enumerate(self.gather(None)):
            if reason is not None:
                raise OSError(f"rank {rank}: {reason}")


@dataclass(frozen=True)
class Ranks:
    """The groups of one rank."""

    world: Group = Group()  # all of them, for Python values
    background: Group = Group()  # all again, for checkpoints, which another thread writes
    everyone: Group = Group()  # all again, for tensors on the device
    shards: Group = Group()  # neighbours, who hold one copy of the model between them
    replicas: Group = Group()  # those who hold the same shard
    sequence: Group = Group()  # neighbours, who split each pass by its tokens

    @classmethod
    def join(cls, options: EngineOptions) -> "Ranks":
        """Lays the ranks of torch's default process group out. All of them call this."""
        size = dist.get_world_size()
        options.check_ranks(size)
        shard_size = options.shard_size or size
        group = functools.partial(_group, dist.group.WORLD)
        world = group(size, 1, "values")
        share_host(world.gather(socket.gethostname()).count(socket.gethostname()))
        return cls(
            world,
            group(size, 1, "checkpoints"),
            group(size, 1, None),
            group(shard_size, 1, None),
            group(size // shard_size, shard_size, None),
            group(options.sequence_parallel, 1, "sequence" if options.sequence_parallel > 1 else None),
        )


def group_timeout(group: Any) -> datetime.timedelta:
    return group._get_backend(torch.device("cpu")).options._timeout  # torch has no public way to it


@functools.cache  # engines share groups, since each takes memory on a device
def _group(default: Any, size: int, stride: int, purpose: str | None) -> Group:
    """This rank's group, of `size` ranks that are `stride` apart."""
    if size == 1:
        return Group()
    members = torch.arange(default.size(), device="cpu").view(-1, size, stride).mT.flatten(0, 1).tolist()
    backend = "gloo" if purpose in ("values", "checkpoints") else None
    handle, _ = dist.new_subgroups_by_enumeration(members, timeout=group_timeout(default), backend=backend)
    return Group(size, dist.get_rank(handle), handle)
