"""The processors and memory of this host that a process may use, within the limits of its cgroups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the limit, the use, and the part of the use that is the cache of files.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)

_sharers = 1


def share_host(processes: int) -> None:
    """Says how many processes plan with this host's memory. An engine does so for its ranks."""
    global _sharers  # noqa: PLW0603
    _sharers = max(_sharers, processes)


def host_memory() -> int:
    """This process's share of the bytes that are still free."""
    free = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit, used, caches in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # there is no such limit, or it is "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free = min(free, room + sum(int(counts.get(name, 0)) for name in caches))
    return max(free, 0) // _sharers


def usable_cpus() -> int:
    """The processors that this process may run on, or its quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's folders and those above them, whose limits hold too. A container sees only the top."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUPS / (controllers and controller), Path(name.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))
