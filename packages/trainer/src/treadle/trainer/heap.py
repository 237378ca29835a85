"""Sets up glibc's heap for training on the CPU."""

import ctypes
import functools
import mmap
import platform
import resource
from pathlib import Path

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


@functools.cache
def tune_heap() -> None:
    """Keeps freed memory, or each new tensor would fault its pages in, and asks for huge pages."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(parameter, value)
    if not _addresses_are_rationed():
        _reserve_huge_pages(libc)


def _addresses_are_rationed() -> bool:
    strict = Path("/proc/sys/vm/overcommit_memory")
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    return limited or not strict.exists() or strict.read_text().strip() == "2"


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """Advice holds only for addresses that the heap has, so it takes them now. Untouched, they are free."""
    size = ctypes.c_size_t(psutil.virtual_memory().total // 2)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
