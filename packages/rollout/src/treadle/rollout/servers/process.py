"""Starts a server's processes, and ends them all, however this process ends."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

from treadle.rollout.backends import KEY_VARIABLE

PLUGIN_PATH = Path(__file__).absolute().parent / "plugin"

# Leaves a watcher in the new process group, which kills the group once our end of the pipe closes. It is
# nobody's child, so whatever kills our children spares it.
_GUARDED = 'exec 3<&0 </dev/null; ( (cat <&3; rm -rf "$0"; kill -s KILL 0) & ); exec "$@" 3<&-'

# These describe the trainer's process group and allocator, or are keys to other servers.
_NOT_INHERITED = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *(KEY_VARIABLE, "VLLM_API_KEY"),
}


class ServerProcess:
    """Holds a loopback port and a scratch folder from the start, and after `start` the server on them."""

    def __init__(self, name: str, logs: Path) -> None:
        # While this socket is bound, the system gives the port to nobody else. It never listens, so the
        # server can.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port: int = self._reservation.getsockname()[1]
        # A Unix socket's path has room for about 100 characters, which a long TMPDIR would use up.
        self._scratch = tempfile.TemporaryDirectory(
            prefix="treadle-server-", dir="/tmp", ignore_cleanup_errors=True
        )
        self.scratch = Path(self._scratch.name)
        self.log = logs / f"{name}-{self.port}.log"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, command: list[str], variables: Mapping[str, str]) -> None:
        """`command` starts with a Python."""
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        environment |= {"TMPDIR": str(self.scratch), "PYTHONUNBUFFERED": "1", **variables}
        for name, first in (("PYTHONPATH", PLUGIN_PATH), ("PATH", Path(command[0]).parent)):
            environment[name] = os.pathsep.join(filter(None, [str(first), environment.get(name)]))
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, self.scratch, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        """None until it has ended."""
        return self._process.poll() if self._process else None

    def end_of_log(self) -> str:
        """With the first error too, which the errors that it causes push far up."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 2**20))
            lines = [line[:400] for line in log.read().decode(errors="replace").splitlines()]
        first = next((line for line in lines[:-40] if re.search(r"(^|\] |\) )[\w.]+Error: ", line)), None)
        return "\n".join([f"The end of {self.log}:", *([first, "..."] if first else []), *lines[-40:]])

    async def stop(self) -> None:
        """Returns once the processes are gone, and so their device memory is free."""
        with self._reservation, self._scratch:
            if not self._process:
                return
            try:
                self._process.terminate()  # lets it remove its shared memory
                await _until(lambda: self.status is not None, 3)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.communicate()
            await _until(lambda: not any(map(self._has_member, psutil.pids())), 60)

    def _has_member(self, pid: int) -> bool:
        assert self._process
        with contextlib.suppress(psutil.Error, OSError):
            return os.getpgid(pid) == self._process.pid and psutil.Process(pid).status() != "zombie"
        return False


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


def arguments(flags: Mapping[str, Any]) -> list[str]:
    """True is a bare flag, false and null leave it out, a list is several values, and a mapping is JSON."""
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
