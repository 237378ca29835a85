"""The process that follows a run's `metrics.jsonl`, and gives each new line to one tracker."""

import contextlib
import dataclasses
import fcntl
import importlib
import json
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import yaml

from treadle.trainer.tracking.names import Names

START = f"from {__name__} import main; main()"
FINISHED = b"finished"  # the run writes it to standard input, unless it failed
CAUSE = "\ncause: "

_POLL = 1  # seconds
_ORPHAN_WAIT = 60  # seconds that it may outlive the run


@dataclass
class Position:
    """`run.dir/tracking/KIND.json`: which tracked run this is, and how far it has got."""

    project: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    step: int = -1  # the last that the tracker has
    place: str = ""  # where to look at it, once it has opened

    @classmethod
    def read(cls, folder: Path, kind: str) -> "Position":
        try:
            return cls(**json.loads((folder / "tracking" / f"{kind}.json").read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return cls()

    def write(self, folder: Path, kind: str) -> None:
        file = folder / "tracking" / f"{kind}.json"
        file.parent.mkdir(exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.partial")
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(file)

    @classmethod
    def rewind(cls, folder: Path, kind: str, project: str, last_step: int | None) -> None:
        position = cls.read(folder, kind)
        if last_step is None or position.project != project:
            position = cls(project)
        else:
            position = cls(project, position.id, min(position.step, last_step))
        position.write(folder, kind)


@dataclass(frozen=True)
class Opening:
    """What a tracker is told of the run."""

    folder: Path
    project: str
    name: str
    id: str
    next_step: int
    config: dict[str, Any]


class Tracker(Protocol):
    place: str
    legal: Callable[[str], str]

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


def main() -> None:
    kind, folder, project, name = sys.argv[1:]
    try:
        _follow(kind, Path(folder), project, name)
    except Exception as error:
        print(f"{CAUSE}{type(error).__name__}: {error}", flush=True)
        os._exit(1)  # a library's exit handlers may wait for its server


def _follow(kind: str, folder: Path, project: str, name: str) -> None:
    ended, last_words = threading.Event(), bytearray()

    def await_end() -> None:
        while more := os.read(0, 64):
            last_words.extend(more)
        ended.set()
        time.sleep(_ORPHAN_WAIT)
        os._exit(1)

    threading.Thread(target=await_end, daemon=True).start()
    file = folder / "metrics.jsonl"
    with file.open("rb") as lines, _alone(folder / "tracking" / f"{kind}.lock"):
        position = Position.read(folder, kind)
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        opening = Opening(folder, project, name, position.id, position.step + 1, config)
        tracker: Tracker = importlib.import_module(f"{__package__}.to_{kind}").Tracker(opening)
        names, position.place = Names(tracker.legal), tracker.place

        def keep_position() -> None:
            if os.path.samestat(file.stat(), os.fstat(lines.fileno())):  # else the run has begun again
                position.write(folder, kind)

        keep_position()
        last_round = False
        while not last_round:
            last_round = ended.is_set()
            while (line := lines.readline()).endswith(b"\n"):
                metrics = json.loads(line)
                step = metrics.pop("step")
                metrics = names({key: math.nan if value is None else value for key, value in metrics.items()})
                if step > position.step:
                    tracker.log(step, metrics)
                    position.step = step
                    keep_position()
            lines.seek(-len(line), os.SEEK_CUR)
            ended.wait(_POLL)
        tracker.close(last_words != FINISHED)


@contextlib.contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """The follower of a run that was killed may still be sending."""
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
