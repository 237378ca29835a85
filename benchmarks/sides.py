"""Runs the functions of a side, such as `run_trl.py`, each in a process of its own, and watches from outside.

A side's process imports its libraries once and forks for each call, which spares the time of importing.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

_ENVIRONMENT = {
    # glibc keeps freed memory. It spares TRL its page faults; treadle sets the same by itself.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "20000000000",
    "HF_HUB_OFFLINE": "1",
}
_MOST_SECONDS = 3600  # of one call


@dataclass(frozen=True)
class Outcome:
    folder: Path
    began: float  # on the wall clock: when the call began, or a fresh process
    ended: float
    peak_gib: float
    value: Any
    steps: list[dict[str, float]]  # the lines of run/metrics.jsonl, with the `time` and `gib` of each

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def seconds_to_start(self) -> float:
        """Until the first step began."""
        return self.steps[0]["time"] - self.steps[0]["timing_s/step"] - self.began


@dataclass
class Sides:
    _servers: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers.values():
            server.communicate()

    def call(
        self, function: str, folder: Path, *, fresh: bool = False, last_step: int | None = None, **given: Any
    ) -> Outcome:
        """Calls `side.name` in `folder`, and ends it once it has recorded `last_step`.

        A `fresh` process imports its libraries itself. On an accelerator all are, since none can fork.
        """
        import torch  # not at the top, where it would come before a side's own imports

        side, name = function.split(".")
        result, metrics = folder / "result.json", folder / "run/metrics.jsonl"
        result.unlink(missing_ok=True)
        (folder / "call.json").write_text(json.dumps([name, given], default=str))
        steps: list[dict[str, float]] = []
        seen, launched = _size(metrics), time.time()
        forks = not fresh and not torch.accelerator.is_available()
        server = self._servers.pop(side) if forks and side in self._servers else _start(side, forks=forks)
        assert server.stdin
        assert server.stdout
        server.stdin.write(f"{folder}\n".encode())
        pid, over = int(server.stdout.readline() or 0), False
        while pid and not over:
            over = bool(select.select([server.stdout], [], [], 0.05)[0])
            if _size(metrics) > seen:
                marks = {"time": metrics.stat().st_mtime, "gib": _resident(pid) / 2**30}
                whole = metrics.read_bytes()[seen:].split(b"\n")[:-1]
                seen += sum(len(line) + 1 for line in whole)
                steps += [line | marks for line in map(json.loads, whole) if line["step"]]
            if last_step and steps and steps[-1]["step"] >= last_step and not over:
                os.kill(pid, signal.SIGUSR2)
                break
        if server.stdout.readline():
            self._servers[side] = server
        else:
            server.communicate()
        if not result.exists():
            raise RuntimeError(f"{function} failed")
        answer = json.loads(result.read_text()) | ({"began": launched} if fresh else {})
        return Outcome(folder, **answer, steps=[s for s in steps if s["step"] <= (last_step or s["step"])])


def _start(side: str, *, forks: bool) -> subprocess.Popen[bytes]:
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("BUILD_WORKING_DIRECTORY", None)  # an app would move there
    command = [sys.executable, str(Path(__file__).absolute().with_name(f"{side}.py")), *["--fork"] * forks]
    return subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _resident(pid: int, measure: str = "rss") -> int:
    try:
        process = psutil.Process(pid)
        return getattr(process.memory_info() if measure == "rss" else process.memory_full_info(), measure)
    except psutil.Error:  # it has ended
        return 0


def serve(functions: dict[str, Any]) -> None:
    """A side's `main`. For each folder that it reads it writes a process id, and a line when that ends."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for folder in sys.stdin:
        if "--fork" not in sys.argv or not os.fork():
            print(os.getpid(), file=answers)
            os.chdir(folder.strip())
            try:
                name, given = json.loads(Path("call.json").read_text())
                _answer(functions[name], given)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)
        os.wait()
        print(file=answers)


def _answer(function: Any, given: dict[str, Any]) -> None:
    def end(value: Any) -> None:
        answer = {"began": began, "ended": time.time(), "peak_gib": round(_peak() / 2**30, 2), "value": value}
        Path("result.json").write_text(json.dumps(answer))
        sys.stdout.flush()
        os._exit(0)

    signal.signal(signal.SIGUSR2, lambda *_: end(None))
    signal.alarm(_MOST_SECONDS)
    began = time.time()
    end(function(**given))


def _peak() -> int:
    """The GPU's if one was used. Else the process's, and the memory that those it started hold now."""
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Not getrusage, whose peak starts at the parent's.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    started = psutil.Process().children(recursive=True)
    return 1024 * int(status["VmHWM"].split()[0]) + sum(_resident(each.pid, "pss") for each in started)
