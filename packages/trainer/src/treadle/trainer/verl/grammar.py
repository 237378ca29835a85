"""The values of Hydra's overrides. Hydra itself pins a parser library that Math-Verify cannot share."""

import re
from collections.abc import Iterator
from typing import Any

_WORDS = {"null": None, "true": True, "false": False}
_DIGITS = r"\d(?:_?\d)*"
_WHOLE = r"(?:0|[1-9](?:_?\d)*)"
_INTEGER = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:{_WHOLE}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?{_DIGITS})?|inf|nan)", re.IGNORECASE
)
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_INTERPOLATION = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
_ITEM = re.compile(rf"(?:\\.|{_INTERPOLATION}|[^,\[\]{{}}])+")
_NAME = re.compile(r"((?:\\.|[^:,{}\\])+):")


def parse_value(text: str) -> Any:
    """Raises ValueError unless `text` is one value."""
    if not text.lstrip().startswith(("[", "{", "'", '"')):
        return _scalar(text)
    try:
        value, rest = _value(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if rest.strip():
        raise ValueError(f"{rest} follows its end")
    return value


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each dotted key under `name`, with its value."""
    if not isinstance(value, dict):
        yield name, value
        return
    for inner, item in value.items():
        if inner != "_target_":  # the class that Hydra builds from a section
            yield from leaves(f"{name}.{inner}" if name else str(inner), item)


def _value(text: str) -> tuple[Any, str]:
    """The value at the start of `text`, and what follows it."""
    text = text.lstrip()
    if text.startswith(("[", "{")):
        return _container(text)
    if text.startswith(("'", '"')):
        if not (quoted := _QUOTED.match(text)):
            raise ValueError("a quote is not closed")
        # Backslashes are escapes only where a quote follows them.
        halved = re.sub(rf"(\\+)(?={quoted[1]}|\Z)", lambda run: run[1][: len(run[1]) // 2], quoted[2])
        return halved, text[quoted.end() :]
    if not (item := _ITEM.match(text)):
        raise ValueError("a value or a bracket is missing")
    return _scalar(item[0]), text[item.end() :]


def _container(text: str) -> tuple[Any, str]:
    end, rest = "]" if text[0] == "[" else "}", text[1:].lstrip()
    items: dict[Any, Any] = {}
    while not rest.startswith(end):
        name: int | str = len(items)
        if end == "}":
            if not (named := _NAME.match(rest)):
                raise ValueError("a key or a bracket is missing")
            name, rest = _unescaped(named[1].strip()), rest[named.end() :]
        items[name], rest = _value(rest)
        rest = rest.lstrip()
        if not rest.startswith((",", end)):
            raise ValueError("a comma or a bracket is missing")
        rest = rest.removeprefix(",").lstrip()
    return items if end == "}" else list(items.values()), rest[1:]


def _scalar(text: str) -> Any:
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _unescaped(text)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)
