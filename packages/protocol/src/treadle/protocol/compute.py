"""The thread on which a process runs its models."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# One for all engines and samplers: each thread that calls torch gets a pool of its own, and
# OpenMP slows every parallel region once the pools outnumber the cores.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="treadle-compute")


async def on_compute_thread(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `function` off the event loop, after the calls that came before it."""
    call = functools.partial(function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_THREAD, call)
