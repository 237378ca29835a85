"""Starts a private Ray instance, or joins a cluster and waits for its nodes."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from treadle.engines import models
from treadle.protocol import UserError
from treadle.trainer.cluster import ray_reaper
from treadle.trainer.config import ClusterOptions

# Ray reads these on import, and keeps the first token that it sees.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback alone, on any system
    "RAY_AUTH_MODE": "token",  # against other users of this machine
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # by default, anything else on the machine would starve the ranks
    "RAY_prestart_worker_first_driver": "0",  # spare processes would only delay the workers
    "RAY_USAGE_STATS_ENABLED": "0",
}


def is_private(options: ClusterOptions) -> bool:
    """Whether a session would start an instance of its own."""
    return not _address(options) and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())


@contextlib.asynccontextmanager
async def ray_session(options: ClusterOptions, say: Callable[[str], None]) -> AsyncIterator[float | None]:
    """Gives the time until which to wait for devices, or None for a private instance, which gets no more."""
    address, private = _address(options), is_private(options)
    deadline = time.monotonic() + 60 * options.wait_minutes
    with contextlib.ExitStack() as cleanup:
        with _environment({} if address else _PRIVATE):
            import ray

            if private and options.nodes > 1:
                raise UserError("cluster.nodes: a private Ray instance has one node. Set cluster.address.")
            if not ray.is_initialized():  # else it is the caller's, who also ends it
                if address:
                    await _join(address, deadline)
                else:
                    _start_private(cleanup)
                cleanup.callback(ray.shutdown)
        said = False
        while (count := sum(node["Alive"] for node in ray.nodes())) < options.nodes:
            if time.monotonic() > deadline:
                raise UserError(
                    f"cluster.nodes: {count} of {options.nodes} nodes joined within cluster.wait_minutes."
                )
            if not said:
                say(f"Waiting up to {options.wait_minutes:g} minutes for {options.nodes} nodes.")
                said = True
            await asyncio.sleep(1)
        yield None if private else deadline


def _address(options: ClusterOptions) -> str | None:
    return options.address or os.environ.get("RAY_ADDRESS")  # a Ray job has the variable


def _start_private(cleanup: contextlib.ExitStack) -> None:
    instance = secrets.token_hex(8)
    command = [sys.executable, "-P", ray_reaper.__file__, instance]
    cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    # The second keeps a process that sets its own title from overwriting its environment.
    with _environment({ray_reaper.MARK: instance, "SPT_NOENV": "1"}):
        _init(address="local", include_dashboard=False, num_cpus=models.usable_cpus())


async def _join(address: str, deadline: float) -> None:
    host, _, port = address.rpartition(":")
    while port.isdigit():  # Ray itself would retry for much longer
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), port), 10)
            writer.close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"cluster.address: nothing answered at {address} within cluster.wait_minutes: {error}"
                ) from None
            await asyncio.sleep(1)
    try:
        _init(address=address)
    except Exception as error:  # Ray has several classes for a bad address, version or token
        raise UserError(f"cluster.address: cannot join Ray at {address}: {error}") from error


def _init(**options: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits without saving


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
