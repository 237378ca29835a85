"""Applies the table to a command line."""

import collections
import contextlib
import difflib
import json
import re
import textwrap
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.verl.files import read_config
from treadle.trainer.verl.grammar import leaves, parse_value
from treadle.trainer.verl.rows import Only, Part, Row, Skip, Use
from treadle.trainer.verl.settings import Refused, Settings
from treadle.trainer.verl.table import SPELLINGS, TABLE

_DEFAULTS = {row.keys: row.default for row in TABLE if isinstance(row, Use | Part)}
_ENGINE_GROUP = re.compile(r"(dp|megatron|veomni|torchtitan|mindspeed|\$\{model_engine\})_(actor|ref|critic)")
_STOCK_GROUPS = ("legacy_data", "rollout", "hf_model", "reward", "rollout_correction", "distillation")


@dataclass(frozen=True)
class Translation:
    values: dict[str, Any]  # of treadle's keys
    own: list[str]  # the overrides that were treadle's already
    origins: dict[str, list[str]]  # for each of treadle's keys, those on the command line that decided it
    report: str  # what is not needed, and what differs

    @property
    def distills(self) -> bool:
        """Whether the keys are those of `treadle distill`."""
        return "teacher.by_source" in self.values

    def traced(self, error: UserError) -> UserError:
        """`error` names treadle's keys. This adds the keys of verl's that they come from."""
        lines = [
            f"{key} comes from {', '.join(origins)}."
            for key, origins in self.origins.items()
            if origins and re.search(rf"(?<![\w.]){re.escape(key)}(?!\w)", str(error))
        ]
        return UserError("\n".join([str(error), *lines]))


def translate(
    arguments: Sequence[str], ours: Container[str], folder: Path | None = None, name: str | None = None
) -> Translation:
    """Raises one error for all the keys that are refused.

    Args:
        arguments: Hydra's overrides, and any of treadle's.
        ours: each `section.name` that treadle has.
        folder, name: Hydra's `--config-path` and `--config-name`.
    """
    line = _Line(ours)
    for key, value in read_config(folder, name or "ppo_trainer"):
        line.set(key, value)
    for argument in arguments:
        line.add(argument)
    settings, origins = Settings(line.given, _DEFAULTS, line.own), {}
    for row in TABLE:
        if isinstance(row, Use) and row.to not in line.own:
            start = len(settings.read)
            with line.refusing(row.keys):
                _apply(row, settings)
            read = dict.fromkeys(settings.read[start:])
            origins[row.to] = [line.typed[key] for key in read if key in line.given]

    unneeded = collections.defaultdict(list)
    for key in line.given:
        with line.refusing(key):
            if why := _judge(key, settings):
                unneeded[why].append(line.typed[key])
    if line.refused:
        lines = [f"  {key}: {why}." for key, why in line.refused.items()]
        raise UserError("\n".join(["these keys of verl's are refused:", *lines]))
    parts = [f"Not needed here, as {why}:\n{_indented(keys)}" for why, keys in unneeded.items()]
    report = "\n".join([*parts, *(f"Note: {note}" for note in settings.notes)])
    return Translation(settings.translated, line.own_arguments, origins, report)


def describe_table() -> str:
    lines = []
    for row in TABLE:
        match row:
            case Use() | Part():
                lines.append(f"{row.keys} ({json.dumps(row.default)})\n      sets {row.to}")
            case Only():
                free = (
                    f" unless {' or '.join(map(str, row.values))}"
                    if isinstance(row.values, tuple) and row.values
                    else ""
                )
                lines.append(f"{row.keys}\n      may be refused{free}: {row.why}")
            case Skip():
                lines.append(f"{row.keys}\n      not needed: {row.why}")
    return "\n".join(f"  {line}" for line in lines)


class _Line:
    """Sorts a command line into verl's keys, in the table's spelling, and treadle's."""

    def __init__(self, ours: Container[str]) -> None:
        self._ours = ours
        self.given: dict[str, Any] = {}
        self.typed: dict[str, str] = {}  # the user's spelling of each
        self.own: dict[str, Any] = {}
        self.own_arguments: list[str] = []
        self.refused: dict[str, str] = {}

    def add(self, argument: str) -> None:
        key, equals, text = argument.lstrip("+~").partition("=")
        if argument.startswith("~"):  # a key that is deleted has its default
            gone = [known for known in self.given if f"{known}.".startswith(f"{_respelt(key)}.")]
            for known in gone:
                del self.given[known]
            return
        if not equals:
            self.refused[argument] = "an override is key=value"
            return
        named = ".".join(key.split(".")[:2]) in self._ours or key.startswith(("teacher.", "distill."))
        is_ours = named and not _verls(key, text)
        try:
            value = parse_value(text)
        except ValueError as error:
            if not is_ours:
                self.refused[key] = f"cannot read the value {text}: {error}"
                return
            value = text
        if is_ours:
            self.own[key] = value
            self.own_arguments.append(f"{key}={text}")
        else:
            for leaf, item in leaves(key, value):
                self.set(leaf, item)

    def set(self, typed: str, value: Any) -> None:
        if "@" in typed or "." not in typed:  # a config group
            if engine := _ENGINE_GROUP.fullmatch(str(value)):
                if engine[2] == "actor" and "$" not in engine[1]:
                    self.set("model_engine", engine[1])
                return
            if value in _STOCK_GROUPS:
                return
        key = _respelt(typed)
        if value is not None or key == typed:  # verl's files keep the old spellings, as null
            self.given[key], self.typed[key] = value, typed

    @contextlib.contextmanager
    def refusing(self, key: str) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            key = refusal.key or key
            self.refused.setdefault(self.typed.get(key, key), str(refusal))
        except (ArithmeticError, AttributeError, TypeError, ValueError):  # a rule met a value of another type
            self.refused.setdefault(self.typed.get(key, key), f"cannot use the value {self.given.get(key)!r}")


def _respelt(key: str) -> str:
    for pattern, spelling in SPELLINGS.items():
        key = re.sub(pattern, spelling, key)
    return key


def _row(key: str) -> Row | None:
    return next((row for row in TABLE if row.matches(key)), None)


def _verls(key: str, text: str) -> bool:
    """Whether a key that treadle has, or lies in one, is verl's too."""
    inner = key.startswith(("critic.megatron.", "algorithm.filter_groups."))
    return inner or _row(_respelt(key)) is not None or (key == "algorithm.filter_groups" and "{" in text)


def _apply(row: Use, settings: Settings) -> None:
    if not row.when(settings):
        return
    if not row.keys.endswith("*"):
        settings.translated[row.to] = row.how(settings[row.keys], settings)
        return
    for key in settings.given:
        if _row(key) is row and (value := settings[key]) is not None:
            settings.translated[row.to[:-1] + key[len(row.keys) - 1 :]] = value


def _judge(key: str, settings: Settings) -> str | None:
    """Why a key that was given is not needed, or None if it was used."""
    match row := _row(key):
        case Skip():
            return row.why
        case Only():
            values = row.values if isinstance(row.values, tuple) else row.values(settings)
            if (value := settings.peek(key)) is not None and value not in values and row.when(settings):
                raise Refused(row.why)
            return (
                None if key in settings.read else "they ask for what treadle does anyway, or have no effect"
            )
        case Use() | Part():
            return None if key in settings.read else "the other keys leave them without effect"
    if settings.given[key] is None and any(row.keys.startswith(f"{key}.") for row in TABLE):
        return None  # an empty section
    close = difflib.get_close_matches(key, _DEFAULTS, 1, 0.9)
    raise Refused("unknown key" + (f". The nearest is {close[0]}" if close else ""))


def _indented(keys: list[str]) -> str:
    return textwrap.fill(
        " ".join(keys), 120, initial_indent="  ", subsequent_indent="  ", break_long_words=False
    )
