"""Rows that a program holds, as a source of data."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.protocol import UserError


def described(value: object) -> str:
    """What stands for an object in a config that is written."""
    return f"<{type(value).__name__} from Python>"


class Rows:
    """A list of dicts or a `datasets.Dataset`. A config that is written or sent has only its description."""

    def __init__(self, rows: Iterable[Any], description: str | None = None) -> None:
        self.rows = rows
        self._description = description or described(rows)

    @staticmethod
    def describes(text: str) -> bool:
        return bool(re.fullmatch(r"<\w+ from Python>", text))

    def __repr__(self) -> str:
        return self._description

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, ((), self._description)  # only the controller reads data

    def __deepcopy__(self, memo: object) -> "Rows":
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, Any]:
        return {"type": "is-instance", "cls": cls}


def as_sources(key: str, value: Any) -> Any:
    """`value`, with `Rows` around each collection of rows in it."""
    if hasattr(value, "with_format"):
        if isinstance(value, Mapping):
            raise UserError(f"{key}: this has the splits {', '.join(map(str, value))}. Give one of them.")
        return Rows(value)
    if isinstance(value, list | tuple):
        has_rows = value and isinstance(value[0], dict) and not hasattr(value[0], "with_format")
        return Rows(value) if has_rows else tuple(as_sources(key, item) for item in value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise UserError(
            f"{key}: this takes no {type(value).__name__}. Give a file, a list of dicts or a Dataset."
        )
    return value
