"""Reads a run's folder, which the run may be writing."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from treadle.trainer.tracking import Secrets


class ReportError(ValueError):
    """A fault in what the user asked for. It is no `UserError`, whose package imports torch."""


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not ((path / "metrics.jsonl").is_file() or (path / "run.lock").is_file()):
            inside = sorted(file.parent for file in path.glob("*/metrics.jsonl"))
            hint = f" Name those inside it, such as {inside[0]}." if inside else ""
            raise ReportError(f"{path} is not a run's folder: it has no metrics.jsonl.{hint}")
        self.unreadable = 0  # whole lines that are no record
        self.secrets = Secrets(self._read_config())  # an older run saved them
        self.config = self.secrets.config

    def steps(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Each step's metrics, with NaN for a value that was not finite."""
        for line in self._records(self.path / "metrics.jsonl"):
            if type(step := line.pop("step", None)) is int:
                yield step, {
                    name: math.nan if value is None else value
                    for name, value in line.items()
                    if isinstance(value, int | float | None)
                }  # fmt: skip
            else:
                self.unreadable += 1

    def sampled_steps(self, split: str) -> dict[int, Path]:
        files = (self.path / "samples").glob(f"{split}_*.jsonl")
        found = ((re.fullmatch(r"[a-z]+_([0-9]+)", file.stem), file) for file in files)
        return dict(sorted((int(name[1]), file) for name, file in found if name))

    def samples(self, file: Path) -> list[dict[str, Any]]:
        return list(map(self.secrets.hide_in_sample, self._records(file)))

    def _records(self, file: Path) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:  # a resume deletes files
            for line in lines:
                try:
                    record = json.loads(line.decode(errors="replace"), parse_constant=lambda _: None)
                except (ValueError, RecursionError):
                    record = None
                if isinstance(record, dict):
                    yield record
                elif line.strip() and line.endswith(b"\n"):  # else it is being written
                    self.unreadable += 1

    def _read_config(self) -> dict[str, dict[str, Any]]:
        file = self.path / "config.yaml"
        try:
            tree = yaml.safe_load(file.read_bytes())
        except FileNotFoundError:
            return {}
        except yaml.YAMLError:
            tree = None
        if not isinstance(tree, dict):
            raise ReportError(f"{file} is damaged. Remove it to report on the run without its config.")
        return {str(section): keys for section, keys in tree.items() if isinstance(keys, dict)}
