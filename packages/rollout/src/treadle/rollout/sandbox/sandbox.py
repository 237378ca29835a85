"""A sandbox by bubblewrap on this machine, or by a SandboxFusion server."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from treadle.engines.models import usable_cpus
from treadle.protocol import UserError, option
from treadle.rollout.remote import Remote, RemoteFailure

# Programs and libraries. Of /etc, only what they need to start.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "HOME": "/work",
    "PYTHONPATH": "/work",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
}
_NOBODY = 65534
_GRACE = 60  # seconds past a command's limit, after which the sandbox itself has failed


@dataclass(frozen=True, kw_only=True)
class SandboxOptions:
    """Where a model's code runs, and its limits."""

    url: str | None = option(None, "A SandboxFusion server; null is bubblewrap on each sampler's machine.")
    timeout: float = option(10.0, "The seconds that a command may run.", gt=0)
    memory_mb: int = option(1024, "The address space of each process.", ge=32)
    disk_mb: int = option(256, "The room for files, which are held in memory.", ge=1)
    processes: int = option(32, "The most processes and threads in a sandbox.", ge=2)
    output_bytes: int = option(2**20, "A command that prints more is stopped.", ge=1, le=2**24)
    concurrency: int | None = option(None, "The most commands at once; null is one for each core.", ge=1)
    workspaces: int = option(64, "The most episodes that hold a workspace at once.", ge=1)
    python: str = option("python3", "The interpreter, as the sandbox sees it.")
    read_only: tuple[str, ...] = option((), "Folders to show beside /usr, such as a virtual environment.")


class ToolFailure(Exception):
    """A fault that is not the model's. Its episode is counted, and left out of training."""


@dataclass(frozen=True)
class Execution:
    stdout: str
    stderr: str
    status: int
    limit: Literal["time", "output"] | None = None  # what stopped it

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.limit

    def __str__(self) -> str:
        """What a model is shown."""
        ending = f"[stopped at the limit on {self.limit}]" if self.limit else f"[exit status {self.status}]"
        return "\n".join(filter(None, [self.stdout.rstrip(), self.stderr.rstrip(), ending * (not self.ok)]))


class Sandbox:
    """Use it in `async with`. Waiting for a place never counts against a command's time."""

    def __init__(self, options: SandboxOptions | None = None) -> None:
        self.options = options = options or SandboxOptions()
        count = options.concurrency or usable_cpus()
        self._running = asyncio.Semaphore(count)
        self._workspaces = asyncio.Semaphore(options.workspaces)
        self._cleanup = contextlib.AsyncExitStack()
        self._remote: Remote | None = None
        self._checked = False

    async def __aenter__(self) -> Self:
        if url := self.options.url:
            url = url.rstrip("/").removesuffix("/run_code") + "/run_code"
            remote = Remote(url, concurrency=2**16, timeout=self.options.timeout + _GRACE)
            self._remote = await self._cleanup.enter_async_context(remote)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def check(self, *, workspaces: bool = False) -> None:
        """Raises `UserError` unless it can run a program. Its users call this at the start."""
        if self._remote and workspaces:
            raise UserError("sandbox.url: a server keeps no workspace. Leave it out, to use bubblewrap.")
        try:
            if not self._checked and not (trial := await self.python("pass")).ok:
                raise ToolFailure(f"an empty program gave: {trial}")
        except ToolFailure as failure:
            raise UserError(
                f"sandbox: {failure}\nA model's code runs only in a sandbox. Install bubblewrap 0.8 or later "
                "where user namespaces are allowed, or set sandbox.url to a SandboxFusion server."
            ) from None
        self._checked = True

    async def python(self, code: str, stdin: str = "") -> Execution:
        """Runs a program in a new sandbox. Raises `ToolFailure` if the sandbox itself fails."""
        async with self._running:
            if self._remote:
                return await self._remotely(self._remote, code, stdin)
            async with _bubblewrap(self.options) as process:
                return await Workspace(process, self.options, asyncio.Semaphore()).python(code, stdin)

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator["Workspace"]:
        """Waits for a place, and gives a sandbox whose files last until the block ends."""
        async with self._workspaces, _bubblewrap(self.options) as process:
            yield Workspace(process, self.options, self._running)

    async def _remotely(self, remote: Remote, code: str, stdin: str) -> Execution:
        options = self.options
        limits = {"run_timeout": options.timeout, "memory_limit_MB": options.memory_mb}
        try:
            answer = await remote.post({"language": "python", "code": code, "stdin": stdin, **limits})
        except RemoteFailure as failure:
            raise ToolFailure(str(failure)) from None
        match answer:
            case {"run_result": {"status": "Finished" | "TimeLimitExceeded" as status} as result}:
                texts = [result.get(name) or "" for name in ("stdout", "stderr")]
                limit: Any = "output" if max(map(len, texts)) > options.output_bytes else None
                stdout, stderr = (text[: options.output_bytes] for text in texts)
                limit = limit if status == "Finished" else "time"
                return Execution(stdout, stderr, result.get("return_code") or 0, limit)
        raise ToolFailure(f"{options.url} did not run the program: {answer!r:.300}")


class Workspace:
    """Commands run one at a time in `/work`. Files outlast a command, and processes do not."""

    def __init__(
        self, process: asyncio.subprocess.Process, options: SandboxOptions, running: asyncio.Semaphore
    ) -> None:
        self._process, self._options, self._running = process, options, running
        self.failure: ToolFailure | None = None
        self._turn = asyncio.Lock()
        self._loop = asyncio.get_running_loop()

    async def shell(self, command: str, stdin: str = "") -> Execution:
        return await self._run("bash", command, stdin)

    async def python(self, code: str, stdin: str = "") -> Execution:
        return await self._run(self._options.python, code, stdin)

    async def write(self, path: str, text: str) -> None:
        quoted = shlex.quote(path)
        result = await self.shell(f'mkdir -p -- "$(dirname -- {quoted})" && cat > {quoted}', text)
        if not result.ok:
            raise OSError(f"cannot write {path}: {result}")

    async def _run(self, program: str, script: str, stdin: str) -> Execution:
        options = self._options
        limits = {
            "RLIMIT_AS": options.memory_mb << 20,
            "RLIMIT_FSIZE": options.disk_mb << 20,
            "RLIMIT_NPROC": options.processes + 1,  # and the supervisor
            "RLIMIT_NOFILE": 256,
            "RLIMIT_CORE": 0,
        }
        request: dict[str, Any] = {"program": program, "stdin": stdin, "script": script, "limits": limits}
        request |= {"seconds": options.timeout, "output_bytes": options.output_bytes}
        # Users' code has an event loop of its own. An answer that nobody waits for is still read.
        asked = asyncio.run_coroutine_threadsafe(self._ask(json.dumps(request)), self._loop)
        answer = await asyncio.shield(asyncio.wrap_future(asked))
        if isinstance(answer, str):
            self.failure = ToolFailure(f"the sandbox failed: {answer}")
            raise self.failure
        return answer

    async def _ask(self, request: str) -> Execution | str:
        process = self._process
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        async with self._turn, self._running:
            try:
                async with asyncio.timeout(self._options.timeout + _GRACE):
                    process.stdin.write(request.encode() + b"\n")
                    if line := await process.stdout.readline():
                        return Execution(**json.loads(line))
                    return (await process.stderr.read()).decode(errors="replace")[-500:] or "it was killed"
            except TimeoutError:
                process.kill()
                return "it does not answer"


@contextlib.asynccontextmanager
async def _bubblewrap(options: SandboxOptions) -> AsyncIterator[asyncio.subprocess.Process]:
    """Nothing of it is on the host's disk, so all of it goes when the process does, or this one."""
    if not (program := shutil.which("bwrap")):
        raise ToolFailure("bwrap is not on the PATH.")
    size = ["--size", str(options.disk_mb << 20)]
    command = [
        *(program, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
        *("--proc", "/proc", "--dev", "/dev"),
        *(word for path in ("/work", "/tmp", "/dev/shm") for word in (*size, "--tmpfs", path)),
        *(word for path in _SYSTEM for word in ("--ro-bind-try", path, path)),
        *(word for path in options.read_only for word in ("--ro-bind", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"),
        *(options.python, "-ISc", Path(__file__).with_name("supervisor.py").read_text()),
    ]
    if os.getuid() == 0:  # the kernel does not hold root to a limit on processes
        command = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *command]
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env=_ENVIRONMENT, cwd="/", limit=2**28, start_new_session=True, **pipes
        )
    except OSError as error:
        raise ToolFailure(f"bwrap does not start: {error}") from None
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            # The whole group, as a sandbox that is starting does not yet die with its parent.
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
