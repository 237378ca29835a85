"""The kinds of row in the table."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.trainer.verl.settings import Settings


@dataclass(frozen=True)
class Row:
    keys: str  # `{a,b}` is either, and `*` is any text

    def matches(self, key: str) -> bool:
        return bool(_pattern(self.keys).fullmatch(key))


@dataclass(frozen=True)
class Use(Row):
    """One key, which sets treadle's key `to`. If both end in `.*`, each entry sets an entry."""

    default: Any
    to: str
    how: Callable[[Any, "Settings"], Any] = lambda value, _: value
    when: Callable[["Settings"], Any] = lambda _: True  # or else the key has no effect


@dataclass(frozen=True)
class Part(Row):
    """One key, which the rule for treadle's key `to` reads."""

    default: Any
    to: str


@dataclass(frozen=True)
class Skip(Row):
    """Keys that cannot change what is learned."""

    why: str


@dataclass(frozen=True)
class Only(Row):
    """Keys that are refused, unless they are null or have one of `values`, or `when` does not hold."""

    values: tuple[Any, ...] | Callable[["Settings"], tuple[Any, ...]]
    why: str
    when: Callable[["Settings"], Any] = lambda _: True


@functools.cache
def _pattern(keys: str) -> re.Pattern[str]:
    marks = {".": r"\.", "*": ".*", "{": "(?:", ",": "|", "}": ")"}
    return re.compile(keys.translate(str.maketrans(marks)))
