"""Saves a run's state, and finds what it resumes from.

`checkpoints/step_N/` holds `state.json`, and a torch distributed checkpoint for each trained role.
"""

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from treadle.protocol import UserError
from treadle.trainer import storage
from treadle.trainer.cluster import Cluster, EngineHandle, Role, Worker
from treadle.trainer.config import RunConfig, as_plain
from treadle.trainer.data import PromptOrder
from treadle.trainer.shelf import STATE, Shelf
from treadle.trainer.tasks import all_of

FORMAT = 1

_SEEN_WITHIN = 90  # seconds; NFS may hide a new file for a minute

# With other values, the saved weights or the position in the data would mean something else.
_FIXED = (
    "model.path",
    "model.overrides",
    *("model.lora_rank", "model.lora_alpha", "model.lora_targets", "model.lora_adapter", "model.quantize"),
    "model.freeze_vision",
    "data.shuffle",
    "data.weights",
    "run.seed",
    "run.start_from",
    "algorithm.advantage",
)


class Stateful(Protocol):
    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    path: str
    state: dict[str, Any]

    @classmethod
    def open(cls, path: str) -> "Checkpoint":
        try:
            state = json.loads(storage.read(f"{path}/{STATE}"))
        except (OSError, ValueError) as error:
            raise _damaged(path, error) from None
        if state["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer treadle. Upgrade to use it.")
        return cls(path, state)

    def has(self, role: str) -> bool:
        return storage.exists(f"{self.path}/{role}")

    async def load(self, role: str, engine: EngineHandle, *, optimizer: bool) -> None:
        if not self.has(role):
            raise UserError(
                f"run.dir: {self.path} has no {role}, which this config needs. Set another run.dir."
            )
        try:
            await engine.load(f"{self.path}/{role}", optimizer=optimizer)
        except OSError as error:
            raise _damaged(self.path, error) from None

    def check_continues(self, command: str, config: Mapping[str, Any], prompts: PromptOrder) -> None:
        """Refuses a config, or prompts, of another run."""
        advice = "To start a new run, set another run.dir."
        if (was := self.state.get("command", "ppo")) != command:
            raise UserError(f"run.dir: {self.path} is of `treadle {was}`. {advice}")
        saved = as_plain(self.state["config"])  # an older run saved its secrets
        for key in _FIXED:
            section, name = key.split(".")
            was, now = (tree.get(section, {}).get(name) for tree in (saved, config))
            moved = now and str(was).startswith("/") and not Path(was.partition(":")[0]).exists()
            if was != now and (was or now) and not moved:  # an older run lacks the newer keys
                raise UserError(f"{key}: this is {now!r}, but {self.path} was trained with {was!r}. {advice}")
        if not prompts.has_fingerprint(self.state["prompts"]):
            raise UserError(
                f"data.train: these are not the prompts that {self.path} was trained on. {advice}"
            )


class Checkpoints:
    """Those of one run. Whatever is registered here starts from the newest, and is in each later one."""

    def __init__(self, config: RunConfig, prompts: PromptOrder) -> None:
        options = self._options = config.run
        self.shelf = Shelf(options.checkpoints or options.dir / "checkpoints")
        plain = as_plain(config)
        self._identity = {"command": config.command, "config": plain, "prompts": prompts.fingerprint()}
        self.dtype = "auto"  # of compute, once it is known; an export rounds what was frozen to it
        self.trained: dict[str, EngineHandle] = {}
        self._parts: dict[str, Stateful] = {}
        self._writing: asyncio.Task[None] | None = None
        with self._reaching_shelf():
            self._claim()
            steps = self.shelf.steps()
        self.resumed = Checkpoint.open(self.shelf.path(steps[-1])) if steps else None
        if self.resumed:
            self.resumed.check_continues(config.command, plain, prompts)
        elif (options.dir / "model").exists():
            raise UserError(
                f"run.dir: {options.dir} holds a finished run with no checkpoint. Set another run.dir."
            )
        self.step: int = self.resumed.state["step"] if self.resumed else 0  # of the newest
        self._best = self.resumed.state["best"] if self.resumed else None  # its step and its validation score
        self._saved_at = time.monotonic()
        if not self.resumed:
            self._origin()

    async def check_seen(self, cluster: Cluster, seconds: float) -> None:
        """Each rank writes its own part, so each must see what the controller writes there."""
        probe = f"{self.shelf.place}/.step_probe_{secrets.token_hex(8)}"
        deadline = time.monotonic() + min(seconds, _SEEN_WITHIN)

        async def look(name: str, worker: Worker) -> None:
            while True:
                try:
                    await worker.read(probe)
                    return
                except OSError as error:
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"run.checkpoints: {name} does not see {self.shelf.place}. Put run.dir or "
                            f"run.checkpoints on a disk that all nodes share, or name a URL.\n{error}"
                        ) from None
                await asyncio.sleep(1)

        with self._reaching_shelf():
            storage.write(probe, b"seen")
        try:
            await all_of(
                look(f"rank {rank} of the {role}", worker)
                for role, ranks in cluster.ranks.items()
                for rank, worker in enumerate(ranks.workers)
            )
        finally:
            storage.delete(probe)

    async def add_engine(self, role: Role, engine: EngineHandle, *, trains: bool) -> None:
        """A frozen engine is never saved. A reference always has the weights that the actor started with."""
        if trains:
            self.trained[role] = engine
        if trains and self.resumed:
            await self.resumed.load(role, engine, optimizer=True)
        elif (trains or role == "reference") and (origin := self._origin()):
            if origin.has(source := role if trains else "actor"):
                await origin.load(source, engine, optimizer=False)
            elif role != "critic":
                raise UserError(
                    f"run.start_from: {origin.path} has no {source}. Export it, and name that in model.path."
                )

    def add_part(self, name: str, part: Stateful) -> None:
        self._parts[name] = part
        if self.resumed:
            part.restore(self.resumed.state["parts"][name])

    async def save_if_due(self, step: int, score: float | None) -> None:
        """`score` is that of the step's validation, if it had one."""
        options = self._options
        is_best = options.keep_best and score is not None and (not self._best or score > self._best["score"])
        if is_best:
            self._best = {"step": step, "score": score}
        overdue = time.monotonic() - self._saved_at >= 60 * (options.save_minutes or math.inf)
        if is_best or overdue or (options.save_every and step % options.save_every == 0):
            await self.save(step, background=True)
        elif self._writing and self._writing.done():
            await self.finish()

    async def save(self, step: int, *, background: bool = False) -> None:
        """In the `background`, it returns once the state is copied. One save is written at a time."""
        await self.finish()
        if step == self.step:
            return
        parts = {name: part.state() for name, part in self._parts.items()}
        state = {"format": FORMAT, "step": step, "best": self._best, "parts": parts, **self._identity}
        state["dtype"] = self.dtype
        with self._saving(step):
            draft = await asyncio.to_thread(self.shelf.begin, step)
            for role, engine in self.trained.items():
                await (engine.begin_save if background else engine.save)(f"{draft}/{role}")
        self.step, self._saved_at = step, time.monotonic()
        self._writing = asyncio.create_task(self._write(draft, json.dumps(state, indent=1), background))
        if not background:
            await self.finish()

    async def finish(self) -> None:
        """Waits for the save that is being written, and raises if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def on_exit(self, kind: type[BaseException] | None, *_: object) -> None:
        """After a failure, a save that has begun is worth finishing. An interruption does not wait."""
        if self._writing and kind and not issubclass(kind, Exception):
            self._writing.cancel()
        await asyncio.gather(self.finish(), return_exceptions=True)

    async def _write(self, draft: str, state: str, background: bool) -> None:
        step, best = self.step, self._best and self._best["step"]

        def commit() -> None:
            self.shelf.commit(step, draft, state)
            for old in self.shelf.steps()[: -self._options.keep_checkpoints]:
                if old != best:
                    self.shelf.remove(old)

        with self._saving(step):
            if background:
                await all_of(engine.end_save() for engine in self.trained.values())
            await asyncio.to_thread(commit)

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = self.shelf.unwritable(step, error)
            with contextlib.suppress(OSError):
                self.shelf.tidy()
            raise failure from error

    @contextlib.contextmanager
    def _reaching_shelf(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"run.checkpoints: cannot use {self.shelf.place}: {error}") from None

    def _claim(self) -> None:
        """Outside `run.dir` no lock keeps another run from resuming these checkpoints, or deleting them."""
        if not self._options.checkpoints:
            return
        mark, own = f"{self.shelf.place}/run_dir.txt", str(self._options.dir.absolute())
        if not storage.exists(mark):
            storage.write(mark, own.encode())
        elif (owner := storage.read(mark).decode()) != own:
            raise UserError(
                f"run.checkpoints: {self.shelf.place} belongs to the run in {owner}. Name another place, or "
                f"if that run has moved here, delete {mark}."
            )

    def _origin(self) -> Checkpoint | None:
        if self._options.start_from is None:
            return None
        path = str(self._options.start_from).rstrip("/")
        try:
            storage.read(f"{path}/{STATE}")
        except OSError as error:
            raise UserError(
                f"run.start_from: {path} is no checkpoint. Name a folder such as checkpoints/step_000020."
                f"\n{error}"
            ) from None
        return Checkpoint.open(path)


def _damaged(path: str, error: Exception) -> UserError:
    return UserError(
        f"{path} is damaged, out of reach, or of another model ({error}). "
        "If it is damaged, remove it to use an earlier one."
    )
