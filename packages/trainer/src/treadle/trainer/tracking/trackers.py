"""Starts a process for each tracker, and never waits for one while the run trains."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.trainer.tracking import follower
from treadle.trainer.tracking.follower import Position

_RETRY_AFTER = 300  # seconds
_LAST_WAIT = 30  # seconds


def is_installed(kind: str) -> bool:
    spec = importlib.util.find_spec(kind)
    return bool(spec and spec.origin)  # a folder of W&B's outputs is found too, with no origin


class Trackers:
    """Each process reads `metrics.jsonl` for itself, so one that failed catches up when it starts again."""

    def __init__(
        self,
        kinds: Sequence[str],
        folder: Path,
        project: str,
        name: str,
        *,
        say: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._each = [_Tracker(kind, folder, [project, name], say, warn) for kind in dict.fromkeys(kinds)]

    def begin(self, last_step: int | None) -> None:
        """Call it once the folder has lost the steps after `last_step`. None begins a new tracked run."""
        for tracker in self._each:
            tracker.begin(last_step)

    def check(self) -> None:
        for tracker in self._each:
            tracker.check()

    def close(self, *, failed: bool) -> None:
        deadline = time.monotonic() + _LAST_WAIT
        for tracker in self._each:
            tracker.ask_to_end(failed)
        for tracker in self._each:
            tracker.wait(deadline)


class _Tracker:
    def __init__(
        self,
        kind: str,
        folder: Path,
        labels: list[str],
        say: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._kind, self._folder, self._labels = kind, folder, labels
        self._say, self._warn = say, warn
        self._process: subprocess.Popen[bytes] | None = None
        self._retry_at = float("inf")
        self._warned = self._announced = False

    def begin(self, last_step: int | None) -> None:
        try:
            Position.rewind(self._folder, self._kind, self._labels[0], last_step)
        except OSError as error:
            self._fail(str(error))
        else:
            self._start()

    def check(self) -> None:
        if self._process is None:
            if time.monotonic() >= self._retry_at:
                self._start()
        elif self._process.poll() is not None:
            self._reap()
        else:
            self._announce()

    def ask_to_end(self, failed: bool) -> None:
        if self._process and self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(OSError), self._process.stdin as line:
                line.write(b"" if failed else follower.FINISHED)

    def wait(self, deadline: float) -> None:
        if self._process is None:
            return
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._warn(f"{self._kind} did not finish in {_LAST_WAIT} s, so it may lack some steps.")
            self._warned = True
        finally:
            self._reap()
        self._announce()

    def _start(self) -> None:
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", follower.START, self._kind, self._folder, *self._labels],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                env=quiet | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the run, which then lets the tracker finish
            )
        except OSError as error:
            self._fail(str(error))

    def _reap(self) -> None:
        assert self._process
        self._process.kill()
        self.ask_to_end(failed=True)
        status, self._process = self._process.wait(), None
        with self._output:
            self._output.seek(max(self._output.seek(0, os.SEEK_END) - 10_000, 0))
            _, marked, cause = self._output.read().decode(errors="replace").rpartition(follower.CAUSE)
        if status:
            self._fail(cause.strip().partition("\n")[0] if marked else f"exit status {status}")

    def _fail(self, cause: str) -> None:
        self._retry_at = time.monotonic() + _RETRY_AFTER
        if not self._warned:
            self._warn(
                f"{self._kind} failed, and training goes on: {cause}\nIt is tried again every "
                f"{_RETRY_AFTER // 60} minutes, and by the same command, and then catches up."
            )
        self._warned = True

    def _announce(self) -> None:
        with contextlib.suppress(OSError):
            if not self._announced and (place := Position.read(self._folder, self._kind).place):
                self._say(f"{self._kind}: {place}")
                self._announced = True
