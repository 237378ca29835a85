"""Writes a config, and the keys that it can have, as text."""

import dataclasses
import datetime
import json
import typing
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from treadle.trainer.config.reading import Dumper, Key, keys_of
from treadle.trainer.config.rows import Rows, described
from treadle.trainer.report import as_text
from treadle.trainer.tracking import Secrets


def as_plain(config: Any) -> Any:
    """A config as dicts, lists and scalars, without its secrets."""
    return secrets_of(config).config


def secrets_of(config: Any) -> Secrets:
    return Secrets(_plain(config))


def fit_to_show(message: str, config: Any = None) -> str:
    """Without secrets, and without characters that a terminal would obey."""
    return as_text(secrets_of(config).hide(message))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if callable(value):
        return f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
    if isinstance(value, Path | Rows | datetime.date):
        return str(value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    # An option from Python may be any object, and what is saved is JSON and YAML.
    return value if value is None or type(value) in (str, bool, int, float) else described(value)


def as_yaml(config: Any) -> str:
    return yaml.dump(as_plain(config), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def describe_keys(schema: type) -> list[tuple[str, str, str]]:
    """Each key's name, default and meaning, also those that only one of its other forms has."""
    rows = []
    keys: dict[str, Key] = {}
    for form in (schema, *getattr(schema, "forms", {}).values()):
        left_out = {*keys, *getattr(form, "idle_keys", tuple)()}
        keys |= {name: key for name, key in keys_of(form).items() if name not in left_out}
    for name, key in keys.items():
        default = key.field.default_factory() if callable(key.field.default_factory) else key.field.default
        meaning = key.field.metadata["description"]
        for kind in (key.type, *typing.get_args(key.type)):
            if typing.get_origin(kind) is typing.Literal:
                meaning += f" One of: {', '.join(map(str, typing.get_args(kind)))}."
        shown = "required" if default is dataclasses.MISSING else json.dumps(_plain(default)).strip('"')
        rows.append((name, shown, meaning))
    return rows
