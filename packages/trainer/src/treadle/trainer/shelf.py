"""Where a run's checkpoints lie: a folder or an object store. Each appears whole or not at all."""

import re
from pathlib import Path

from treadle.protocol import UserError
from treadle.trainer import folder, storage

STATE = "state.json"


class Shelf:
    """On a disk a checkpoint is written under another name, and renamed.

    An object store cannot rename, so there `STATE` is written last and deleted first.
    """

    def __init__(self, place: str | Path) -> None:
        self.place = str(place).rstrip("/")
        self._renames = not storage.is_url(self.place)

    def path(self, step: int) -> str:
        return f"{self.place}/step_{step:06}"

    def steps(self) -> list[int]:
        """Of the whole checkpoints, oldest first."""
        return [
            step for step in self._begun() if self._renames or storage.exists(f"{self.path(step)}/{STATE}")
        ]

    def begin(self, step: int) -> str:
        """Where to write it. What earlier saves left unfinished is removed."""
        self.tidy()
        return str(folder.draft_of(Path(self.path(step)))) if self._renames else self.path(step)

    def commit(self, step: int, draft: str, state: str) -> None:
        storage.write(f"{draft}/{STATE}", state.encode())
        if self._renames:
            folder.commit(Path(self.path(step)))

    def remove(self, step: int) -> None:
        if self._renames:
            folder.remove(Path(self.path(step)))
        else:
            storage.delete(f"{self.path(step)}/{STATE}")
            storage.delete(self.path(step))

    def tidy(self) -> None:
        drafts = [
            f"{self.place}/{name}" for name in storage.names_in(self.place) if name.startswith(".step_")
        ]
        for draft in drafts + [self.path(step) for step in {*self._begun()} - {*self.steps()}]:
            storage.delete(draft)

    def unwritable(self, step: int, error: OSError) -> UserError:
        if self._renames:
            return folder.unwritable(Path(self.path(step)), error)
        return UserError(f"cannot write {self.path(step)}. What was saved before is intact.\n{error}")

    def _begun(self) -> list[int]:
        names = storage.names_in(self.place)
        return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step_(\d{6,})", name)))
