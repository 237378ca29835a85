"""The run's folder, and how any output is locked and written so that it appears whole."""

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.protocol import UserError

_OUTPUTS = ("config.yaml", "metrics.jsonl", "samples", "checkpoints", "model")
_LOCK = "run.lock"  # it also marks the folder as a run's


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        taken = [name for name in _OUTPUTS if (path / name).exists()]
        if taken and not (path / _LOCK).exists():
            raise UserError(f"run.dir: {path} is not a run's folder, and a run would replace its {taken[0]}.")

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return holding(self.path / _LOCK, "run.dir", self.path, "another run is using")

    def begin(self, config: str, last_step: int | None) -> None:
        """Writes the config, and removes the records of the steps after `last_step`, which are redone."""
        last = -1 if last_step is None else last_step
        metrics = self.path / "metrics.jsonl"
        lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= last]
        for name, text in (("config.yaml", config), ("metrics.jsonl", "".join(kept))):
            with replacing(self.path / name) as draft:
                draft.write_text(text, encoding="utf-8")
        (self.path / "samples").mkdir(exist_ok=True)
        for file in (self.path / "samples").iterdir():
            if (found := re.fullmatch(r"(?:train|val)_(\d+)\.jsonl", file.name)) and int(found[1]) > last:
                file.unlink()

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    def write_samples(self, split: str, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        lines = (json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)
        file = self.path / "samples" / f"{split}_{step:06}.jsonl"
        file.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def holding(lock: Path, key: str, place: Path, taken: str) -> Iterator[None]:
    """Locks the file `lock`, which guards the `place` that `key` names. `taken` says who else has it."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("a")
    except OSError as error:
        raise UserError(f"{key}: cannot write to {place}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{key}: {taken} {place}.") from None
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write a file or folder, which takes the name `path` only once it is whole."""
    draft = draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield draft
        commit(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def commit(path: Path) -> None:
    """Gives the draft its name, so that it also outlasts a crash of the machine."""
    draft = draft_of(path)
    for written in [draft, *draft.rglob("*")]:
        _sync(written)
    if path.is_dir():
        remove(path)
    draft.replace(path)
    _sync(path.parent)


def unwritable(path: Path, error: OSError) -> UserError:
    free = shutil.disk_usage(path.parent).free // 2**20 if path.parent.exists() else 0
    return UserError(
        f"cannot write {path}, on a disk with {free:,} MiB free. What was saved before is intact.\n{error}"
    )


def remove(folder: Path) -> None:
    """Renames it first, so that a kill never leaves half of it under its name."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
