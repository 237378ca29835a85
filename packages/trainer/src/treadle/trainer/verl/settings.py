"""What a rule of the table reads: verl's keys with their defaults, and treadle's keys so far."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from treadle.trainer.verl.grammar import parse_value

_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_ROUNDS = 32  # of interpolation; more means that a key refers to itself


class Refused(Exception):
    """A key asks for what treadle lacks. With no `key`, it is that of the row being applied."""

    def __init__(self, why: str, key: str | None = None) -> None:
        super().__init__(why)
        self.key = key


class Settings:
    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        self.given = given
        self.own = own  # treadle's keys on the same command line, which win
        self.translated: dict[str, Any] = {}
        self.read: list[str] = []
        self.notes: list[str] = []
        self._defaults = defaults

    def __getitem__(self, key: str) -> Any:
        """The value of verl's `key`, which then counts as used. Null is the default."""
        self.read.append(key)
        value, default = self.peek(key), self._defaults.get(key)
        if isinstance(default, bool) and value not in (True, False):
            raise Refused(f"this is True or False, not {value!r}", key)
        if type(default) in (int, float) and type(value) not in (int, float):
            raise Refused(f"this is a number, not {value!r}", key)
        return value

    def peek(self, key: str) -> Any:
        value = self._resolve(self.given.get(key), key)
        return self._resolve(self._defaults.get(key), key) if value is None else value

    def ours(self, key: str) -> Any:
        return self.own.get(key, self.translated.get(key))

    def _resolve(self, value: Any, key: str) -> Any:
        """Fills in OmegaConf's `${...}`. One that is the whole value keeps its type."""
        for _ in range(_ROUNDS):
            if isinstance(value, list):
                return [self._resolve(item, key) for item in value]
            if not isinstance(value, str) or not (found := _INNERMOST.search(value)):
                return value
            inner = self._look_up(found[1].strip(), key)
            if found[0] != value:
                inner = f"{value[: found.start()]}{'null' if inner is None else inner}{value[found.end() :]}"
            value = inner
        raise Refused("its interpolations do not end", key)

    def _look_up(self, expression: str, key: str) -> Any:
        resolver, _, arguments = expression.partition(":") if ":" in expression else ("", "", expression)
        name, comma, fallback = (part.strip() for part in arguments.partition(","))
        if resolver == "now":
            return time.strftime(arguments)
        if resolver == "oc.env" and name in os.environ:
            return os.environ[name]
        if resolver in ("", "oc.select"):
            if dots := len(name) - len(name.lstrip(".")):
                name = ".".join([*key.split(".")[:-dots], name.lstrip(".")])
            for source in (self.given, self._defaults):
                if source.get(name) is not None:
                    return source[name]
        if comma and resolver in ("oc.env", "oc.select"):
            return parse_value(fallback)
        if name in self.given or name in self._defaults:
            return None
        raise Refused(f"${{{expression}}} has no value here", key)
