"""Makes a config from Python values, with the checks that a command line gets."""

import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from treadle.protocol import UserError
from treadle.trainer.config.reading import Dumper, keys_of, load_config

C = TypeVar("C")

# What a section's name stands for when it is given one value.
_MAIN_KEYS = {
    "model": "model.path",
    "data": "data.train",
    "reward": "reward.function",
    "teacher": "teacher.path",
    "run": "run.dir",
}


def as_override(key: str, value: Any) -> str:
    """The `key=value` that reads back as `value`, which holds only dicts, lists and scalars."""
    # After the name of an option that takes text, brackets would be read as text, and not refused.
    if isinstance(value, dict | list) and key.count(".") == 1:
        key, name = key.split(".")
        value = {name: value}
    style = '"' if isinstance(value, str) else None
    text = yaml.dump(value, Dumper=Dumper, default_style=style, default_flow_style=True, sort_keys=False)
    return f"{key}={text.strip().removesuffix('...').strip()}"


def config_of(schema: type[C], file: Path | None, settings: Sequence[str | Mapping[str, Any]]) -> C:
    """Each of `settings` is a `key=value`, or a dict of sections and dotted keys. The later ones win."""
    keys, overrides = keys_of(schema), []
    objects: dict[
        str, Any
    ] = {}  # functions and rows, by the text that stands for each while keys are checked

    def plain(name: str, value: Any) -> Any:
        kind = str(getattr(keys.get(".".join(name.split(".")[:2])), "type", "Any"))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (str, bool, int, float):
            return value
        if type(value) is dict:
            return {inner: plain(name, item) for inner, item in value.items()}
        if isinstance(value, list | tuple) and not ("Rows" in kind and value and type(value[0]) is dict):
            return [plain(name, item) for item in value]
        if not (callable(value) if "Callable" in kind else "Any" in kind or "Rows" in kind):
            raise UserError(f"{name}: this takes no {type(value).__name__}. {_meaning(keys, name)}")
        objects[text := f"<{type(value).__name__} {len(objects)}>"] = value
        return text

    for setting in settings:
        if isinstance(setting, str):
            overrides.append(setting)
        else:
            overrides += [as_override(name, plain(name, value)) for name, value in _keyed(setting, keys)]
    read = load_config(_sections_of(schema), file, overrides)
    return read.schema(**{name: _restored(options, objects) for name, options in vars(read).items()})


def _keyed(setting: Mapping[str, Any], keys: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in setting.items():
        if "." not in name and isinstance(value, Mapping) and not hasattr(value, "with_format"):
            yield from ((f"{name}.{inner}", item) for inner, item in value.items())
        else:
            yield _MAIN_KEYS[name] if _MAIN_KEYS.get(name) in keys else name, value


def _meaning(keys: Mapping[str, Any], name: str) -> str:
    return keys[".".join(name.split(".")[:2])].field.metadata["description"]


def _sections_of(schema: type) -> Any:
    """A class with the sections of `schema`. Its checks across them wait, since they call the functions."""
    hints = typing.get_type_hints(schema)
    forms = {name: _sections_of(form) for name, form in getattr(schema, "forms", {}).items()}
    sections = [(section.name, hints[section.name]) for section in dataclasses.fields(schema)]
    return dataclasses.make_dataclass("Sections", sections, namespace={"schema": schema, "forms": forms})


def _restored(value: Any, objects: Mapping[str, Any]) -> Any:
    if dataclasses.is_dataclass(value):
        return type(value)(**_restored(vars(value), objects))  # type: ignore[misc]
    if isinstance(value, dict):
        return {name: _restored(item, objects) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_restored(item, objects) for item in value)
    return objects.get(value, value) if isinstance(value, str) else value
