"""Puts the runs' data, a style sheet and a script into one file."""

import base64
import dataclasses
import datetime
import hashlib
import importlib.resources
import json
import os
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.trainer.report import transcripts
from treadle.trainer.report.curves import Curves
from treadle.trainer.report.illnesses import Doctor
from treadle.trainer.report.reading import ReportError, SavedRun

MOST_RUNS = 32

_MARK = b'<!doctype html>\n<meta name="generator" content="treadle report">'
_TRANSCRIPT_BYTES = 8_000_000


@dataclass(frozen=True)
class Report:
    path: Path
    notes: list[str]  # what ails the runs, and what the page leaves out


def write_report(folders: Sequence[Path], output: Path | None = None, steps: Collection[int] = ()) -> Report:
    """`output` is by default `report.html` in the one run's folder, or for several runs here.

    `steps` chooses whose transcripts are shown.
    """
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))  # noqa: PTH100
    if not 0 < len(paths) <= MOST_RUNS:
        raise ReportError(f"Name 1 to {MOST_RUNS} runs, not {len(paths)}.")
    output = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    try:
        saved = list(map(SavedRun, paths))
        _refuse_foreign(output)
        sampled = {step for run in saved for split in ("train", "val") for step in run.sampled_steps(split)}
        if missing := set(steps) - sampled:
            raise ReportError(f"--steps: no run has samples of step {min(missing)}.")
        base = os.path.commonpath([path.parent for path in paths])
        room = _TRANSCRIPT_BYTES // len(saved)
        runs = [_describe(run, str(run.path.relative_to(base)), steps, room) for run in saved]
        _replace(output.resolve(), _as_html(runs))
    except OSError as error:
        raise ReportError(f"{error.filename or output}: {error.strerror}.") from None
    return Report(output, [f"{run['name']}: {note}" for run in runs for note in run["notes"]])


def _describe(run: SavedRun, name: str, steps: Collection[int], room: int) -> dict[str, Any]:
    curves, doctor, left_out = Curves(), Doctor(run.config), list[str]()
    for step, metrics in run.steps():
        curves.add(step, metrics)
        doctor.examine(step, metrics)
    drawn = curves.as_data(left_out)
    shown = transcripts.choose(run, steps, room, left_out)
    if run.unreadable:
        left_out.append(f"{run.unreadable:,} lines of its files are damaged.")
    return {
        "name": name,
        "step": curves.last_step,
        "finished": (run.path / "model").is_dir(),
        "config": {
            f"{section}.{key}": value if isinstance(value, str) else _as_json(value)
            for section, keys in run.config.items()
            for key, value in keys.items()
        },
        "curves": {run.secrets.hide_in_metric(metric): curve for metric, curve in drawn.items()},
        "seconds": curves.seconds(),
        "findings": list(map(dataclasses.asdict, doctor.findings.values())),
        "transcripts": shown,
        "left_out": left_out,
        "notes": [*(str(finding) for finding in doctor.findings.values() if finding.ongoing), *left_out],
    }


def _as_html(runs: list[dict[str, Any]]) -> bytes:
    files = importlib.resources.files(__package__)
    style = (files / "page.css").read_text(encoding="utf-8")
    parts = ("elements.js", "charts.js", "transcripts.js", "page.js")
    script = "".join((files / name).read_text(encoding="utf-8") for name in parts)
    made = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    page = string.Template((files / "page.html").read_text(encoding="utf-8")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=_as_json({"made": made, "runs": runs}, (",", ":")).replace(
            "<", "\\u003c"
        ),  # no text ends the tag
    )
    return page.encode(errors="backslashreplace")  # which for half a surrogate pair is JSON's escape


def _as_json(value: Any, separators: tuple[str, str] | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, separators=separators, default=str)


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _refuse_foreign(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if file.read(len(_MARK)) == _MARK:
                return
    if output.exists():
        raise ReportError(f"{output} exists, and is not a report. Name another file with --output.")


def _replace(output: Path, page: bytes) -> None:
    """A browser that reloads meanwhile gets the old page or the new one."""
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".report.{secrets.token_hex(8)}.partial")
    try:
        draft.write_bytes(page)
        draft.replace(output)
    except OSError as error:
        raise ReportError(
            f"cannot write {output}: {error.strerror}. Name another file with --output."
        ) from None
    finally:
        draft.unlink(missing_ok=True)
