"""Saves a run's state, and finds what it resumes from.

`checkpoints/step_N/` holds `state.json`, and a torch distributed checkpoint for each trained role.
"""

import json
import math
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from treadle.protocol import UserError
from treadle.trainer.cluster import EngineHandle, Role
from treadle.trainer.config import RunOptions
from treadle.trainer.folder import remove, replacing

FORMAT = 1

# With other values, the saved weights or the position in the data would mean something else.
_FIXED = (
    "model.path",
    "model.overrides",
    "data.shuffle",
    "run.seed",
    "run.start_from",
    "algorithm.advantage",
)


class Stateful(Protocol):
    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / "state.json").read_text())
        except (OSError, ValueError) as error:
            raise _damaged(path, error) from None
        if state["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer treadle. Upgrade to use it.")
        return cls(path, state)

    async def load(self, role: str, engine: EngineHandle, *, optimizer: bool) -> None:
        if not (self.path / role).exists():
            raise UserError(
                f"run.dir: {self.path} has no {role}, which this config needs. Set another run.dir."
            )
        try:
            await engine.load(self.path / role, optimizer=optimizer)
        except OSError as error:
            raise _damaged(self.path, error) from None

    def check_continues(self, config: Mapping[str, Any], prompts: str) -> None:
        """Refuses a config, or a fingerprint of the prompts, that is of another run."""
        advice = "To start a new run, set another run.dir."
        for key in _FIXED:
            section, name = key.split(".")
            was, now = (tree.get(section, {}).get(name) for tree in (self.state["config"], config))
            moved = now and str(was).startswith("/") and not Path(was.partition(":")[0]).exists()
            if was != now and not moved:
                raise UserError(f"{key}: this is {now!r}, but {self.path} was trained with {was!r}. {advice}")
        if self.state["prompts"] != prompts:
            raise UserError(
                f"data.train: these are not the prompts that {self.path} was trained on. {advice}"
            )


class Checkpoints:
    """Those of one run. Whatever is registered here starts from the newest, and is in each later one."""

    def __init__(self, options: RunOptions, config: Mapping[str, Any], prompts: str) -> None:
        self._options = options
        self._folder = options.dir / "checkpoints"
        self._identity = {"config": config, "prompts": prompts}
        self.trained: dict[str, EngineHandle] = {}
        self._parts: dict[str, Stateful] = {}
        paths = self._complete()
        self.resumed = Checkpoint.open(paths[-1]) if paths else None
        if self.resumed:
            self.resumed.check_continues(config, prompts)
        elif (options.dir / "model").exists():
            raise UserError(
                f"run.dir: {options.dir} holds a finished run with no checkpoint. Set another run.dir."
            )
        self.step: int = self.resumed.state["step"] if self.resumed else 0  # of the newest
        self._best = self.resumed.state["best"] if self.resumed else None  # its step and its validation score
        self._saved_at = time.monotonic()
        if not self.resumed:
            self._origin()

    async def add_engine(self, role: Role, engine: EngineHandle, *, trains: bool) -> None:
        """A frozen engine is never saved: it always has the weights that the actor started with."""
        if trains:
            self.trained[role] = engine
        if trains and self.resumed:
            await self.resumed.load(role, engine, optimizer=True)
        elif (origin := self._origin()) and (origin.path / (source := role if trains else "actor")).exists():
            await origin.load(source, engine, optimizer=False)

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
            await self.save(step)

    async def save(self, step: int) -> None:
        if step == self.step:
            return
        for abandoned in self._folder.glob(".step_*"):
            shutil.rmtree(abandoned)
        parts = {name: part.state() for name, part in self._parts.items()}
        state = {"format": FORMAT, "step": step, "best": self._best, "parts": parts, **self._identity}
        with replacing(self._path(step)) as draft:
            draft.mkdir(parents=True)
            for role, engine in self.trained.items():
                await engine.save(draft / role)
            (draft / "state.json").write_text(json.dumps(state, indent=1))
        self.step, self._saved_at = step, time.monotonic()
        for old in self._complete()[: -self._options.keep_checkpoints]:
            if not self._best or old != self._path(self._best["step"]):
                remove(old)

    def _origin(self) -> Checkpoint | None:
        if (path := self._options.start_from) is None:
            return None
        if not Path(path, "state.json").exists():
            raise UserError(
                f"run.start_from: {path} is no checkpoint. Name a folder such as checkpoints/step_000020."
            )
        return Checkpoint.open(Path(path))

    def _path(self, step: int) -> Path:
        return self._folder / f"step_{step:06}"

    def _complete(self) -> list[Path]:
        paths = [path for path in self._folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged, or is of another model ({error}). Remove it to use an earlier one.")
