"""The first process of a sandbox. It runs the command in each line of JSON, and answers with a line.

As process 1 it gets no signal from the others, and they all end with it. It imports nothing of treadle.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time


def _run(program: str, script: str, stdin: str, seconds: float, output_bytes: int, limits: dict) -> dict:
    def restrict() -> None:
        for name, value in limits.items():
            resource.setrlimit(getattr(resource, name), (value, value))

    def in_memory(text: str) -> int:
        descriptor = os.memfd_create("input")
        os.pwrite(descriptor, text.encode(errors="replace"), 0)
        return descriptor

    # They take no room on the disk, which an earlier command may have filled.
    source, code = in_memory(stdin), in_memory(script)
    process = subprocess.Popen(
        [program, f"/dev/fd/{code}"],
        stdin=source,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[code],
        preexec_fn=restrict,  # noqa: PLW1509
    )
    os.close(source)
    os.close(code)
    with process:
        outputs, limit = _collect(process, time.monotonic() + seconds, output_bytes)
    with contextlib.suppress(ChildProcessError):
        while True:  # orphans count towards the limit on processes until they are reaped
            os.wait()
    stdout, stderr = (output[:output_bytes].decode(errors="replace") for output in outputs)
    return {"stdout": stdout, "stderr": stderr, "status": process.returncode, "limit": limit}


def _collect(process: subprocess.Popen, deadline: float, output_bytes: int) -> tuple:
    outputs = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr) if pipe}
    unread, limit = list(outputs), None
    while not limit and (unread or process.poll() is None):
        if process.poll() is not None:
            _kill_all()  # they may hold the pipes open
        for pipe in select.select(unread, [], [], 0.05 if unread else 0.001)[0]:
            outputs[pipe] += (chunk := os.read(pipe, 2**16))
            if not chunk:
                unread.remove(pipe)
        if max(map(len, outputs.values())) > output_bytes:
            limit = "output"
        elif time.monotonic() > deadline:
            limit = "time"
    _kill_all()
    return outputs.values(), limit


def _kill_all() -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


if __name__ == "__main__":
    if os.getpid() != 1:  # `_kill_all` must reach no further than a sandbox
        sys.exit("This runs only as the first process of a sandbox.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123
        file.write("1000")  # when the machine is short of memory, a sandbox goes first
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: commands cannot reach this process's pipes or memory
    for line in sys.stdin:
        print(json.dumps(_run(**json.loads(line))), flush=True)
