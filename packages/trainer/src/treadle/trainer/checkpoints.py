"""Saves a run's state, and finds what it resumes from.

`checkpoints/step_N/` holds `state.json`, and a torch distributed checkpoint for each trained role.
"""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.cluster import EngineHandle
from treadle.trainer.folder import remove, replacing

FORMAT = 1

# With other values, the saved weights or the position in the data would mean something else.
_FIXED = ("model.path", "model.overrides", "data.shuffle", "run.seed", "algorithm.advantage")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    async def load(self, role: str, engine: EngineHandle) -> None:
        if not (self.path / role).exists():
            raise UserError(
                f"run.dir: {self.path} has no {role}, which this config needs. Set another run.dir."
            )
        try:
            await engine.load(self.path / role)
        except OSError as error:
            raise _damaged(self.path, error) from None

    def check_continues(self, config: Mapping[str, Any], prompts: str) -> None:
        """Refuses a config, or a fingerprint of the prompts, that is of another run."""
        advice = "To start a new run, set another run.dir."
        for key in _FIXED:
            section, name = key.split(".")
            was, now = (tree.get(section, {}).get(name) for tree in (self.state["config"], config))
            moved = str(was).startswith("/") and not Path(was.partition(":")[0]).exists()
            if was != now and not moved:
                raise UserError(f"{key}: this is {now!r}, but {self.path} was trained with {was!r}. {advice}")
        if self.state["prompts"] != prompts:
            raise UserError(
                f"data.train: these are not the prompts that {self.path} was trained on. {advice}"
            )


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._keep = keep

    def latest(self) -> Checkpoint | None:
        if not (paths := self._complete()):
            return None
        try:
            state = json.loads((paths[-1] / "state.json").read_text())
        except (OSError, ValueError) as error:
            raise _damaged(paths[-1], error) from None
        if state["format"] > FORMAT:
            raise UserError(f"run.dir: {paths[-1]} was written by a newer treadle. Upgrade to resume it.")
        return Checkpoint(paths[-1], state)

    async def save(self, step: int, engines: Mapping[str, EngineHandle], state: Mapping[str, Any]) -> None:
        for abandoned in self._folder.glob(".step_*"):
            shutil.rmtree(abandoned)
        with replacing(self._folder / f"step_{step:06}") as draft:
            draft.mkdir(parents=True)
            for role, engine in engines.items():
                await engine.save(draft / role)
            (draft / "state.json").write_text(json.dumps({"format": FORMAT, "step": step, **state}, indent=1))
        for old in self._complete()[: -self._keep]:
            remove(old)

    def _complete(self) -> list[Path]:
        paths = [path for path in self._folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"run.dir: {path} is damaged ({error}). Remove it to use an earlier one.")
