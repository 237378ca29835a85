"""Turns a YAML file and `key=value` overrides into a checked config."""

import dataclasses
import difflib
import functools
import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from treadle.protocol import UserError
from treadle.trainer.config.rows import Rows, as_sources
from treadle.trainer.storage import is_url

C = TypeVar("C")

# Text that is a path, and not a hub id or a module, even if there is no such file.
_PATH = re.compile(r"^[./~]|\.(py|jsonl|json|parquet|csv|tsv|jinja|j2)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Key:
    section: str
    field: dataclasses.Field[Any]
    type: Any


def keys_of(schema: type) -> dict[str, Key]:
    """Each `section.name` of a config class."""
    hints = functools.cache(typing.get_type_hints)
    sections = {section.name: hints(schema)[section.name] for section in dataclasses.fields(schema)}
    return {
        f"{section}.{field.name}": Key(section, field, hints(options)[field.name])
        for section, options in sections.items()
        for field in dataclasses.fields(options)
    }


def load_config(schema: type[C], file: Path | None = None, overrides: Sequence[str] = ()) -> C:
    """Relative paths start at `file` if they are in it, and otherwise at the working directory.

    A schema may have `forms`, other schemas by the name of a section. Giving that section chooses one.
    It may also have `adopt`, which rewrites what a file holds, given the keys that are overridden.
    """
    given = {str(name): value for name, value in read_file(file).items()} if file is not None else {}
    overridden = {override.partition("=")[0] for override in overrides}
    named = {name.partition(".")[0] for name in (*given, *overridden)}
    schema = next((form for name, form in getattr(schema, "forms", {}).items() if name in named), schema)
    if adopt := getattr(schema, "adopt", None):
        given = adopt(given, overridden)
    keys = keys_of(schema)
    tree: dict[str, dict[str, Any]] = {key.section: {} for key in keys.values()}

    def put(name: str, value: Any, base: Path) -> None:
        if name in tree and (value is None or isinstance(value, dict)):
            for inner, item in (value or {}).items():
                put(f"{name}.{inner}", item, base)
            return
        key, inside = _find(name, keys)
        if inside:  # an entry of a free-form option, such as model.overrides.vocab_size
            target = tree[key.section]
            for part in [key.field.name, *inside[:-1]]:
                target[part] = dict(target[part]) if isinstance(target.get(part), dict) else {}
                target = target[part]
            target[inside[-1]] = _normalise_path(value, key, base)
        else:
            tree[key.section][key.field.name] = _normalise(value, key, base)

    for name, key in keys.items():
        if isinstance(key.field.default, Path):
            put(name, str(key.field.default), Path.cwd())
    if file is not None:
        for name, value in given.items():
            put(name, value, file.absolute().parent)
    for override in overrides:
        put(*_read_override(override, keys), Path.cwd())

    import pydantic  # a config that is built in Python does without it

    strictness = pydantic.ConfigDict(allow_inf_nan=False)
    try:
        return pydantic.TypeAdapter(list[schema], config=strictness).validate_python([tree])[0]  # type: ignore[valid-type]
    except pydantic.ValidationError as error:
        raise UserError("\n".join(_explain(error.errors(), keys))) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would let the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {name} is there twice", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


class Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


for _resolver in (_Loader, Dumper):  # YAML 1.1 reads 1e-6 as text
    _exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    _resolver.add_implicit_resolver("tag:yaml.org,2002:float", _exponent, "-+.0123456789")


def read_file(file: Path) -> dict[Any, Any]:
    try:
        with file.open("rb") as stream:
            tree = yaml.load(stream, _Loader) or {}
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{file} must hold sections such as `model:`, with their keys indented below.")
    return tree


def _read_override(override: str, keys: dict[str, Key]) -> tuple[str, Any]:
    name, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override}: an override is key=value, and a config file follows --config.")
    kinds = (keys[name].type, *typing.get_args(keys[name].type)) if name in keys else ()
    is_nested = text.startswith("[") and any(tuple in (kind, typing.get_origin(kind)) for kind in kinds)
    is_nested |= text.startswith("{") and any(dict in (kind, typing.get_origin(kind)) for kind in kinds)
    is_text = str in kinds or Path in kinds
    if is_text and text != "null" and not is_nested and not text.startswith(("'", '"')):
        return name, text  # 007, no and {{ x }} are not to be read as YAML
    try:
        return name, yaml.load(text, _Loader)
    except yaml.YAMLError:
        raise UserError(f"{name}: cannot read the value {text}. Put text in quotes.") from None


def _find(name: str, keys: dict[str, Key]) -> tuple[Key, list[str]]:
    """The key that `name` is, or lies inside, and the rest of `name`."""
    parts = name.split(".")
    key = keys.get(".".join(parts[:2]))
    if key and (len(parts) == 2 or typing.get_origin(key.type) is dict):
        return key, parts[2:]
    sections = {key.section for key in keys.values()}
    if name in sections:
        raise UserError(
            f"{name}: this is a section, with keys such as {next(k for k in keys if k.startswith(name))}."
        )
    elsewhere = [known for known in keys if known.endswith(f".{parts[-1]}")]
    close = difflib.get_close_matches(name, [*keys, *sections], 1, 0.85) or elsewhere
    free = [known for known in keys if known.startswith(f"{parts[0]}.") and known.endswith("_options")]
    close = close or [f"{known}.{parts[-1]}" for known in free]
    close = close or difflib.get_close_matches(name, [*keys, *sections], 1)
    raise UserError(
        f"{name}: unknown key. " + (f"Did you mean {' or '.join(close)}?" if close else "See --help.")
    )


def _normalise(value: Any, key: Key, base: Path) -> Any:
    if isinstance(value, bool) and {int, float} & {key.type, *typing.get_args(key.type)}:
        return str(value).lower()  # so that it is refused, and not taken for 0 or 1
    if Rows in typing.get_args(key.type):
        value = as_sources(f"{key.section}.{key.field.name}", value)
        value = list(value) if isinstance(value, tuple) else value
    if isinstance(value, str) and typing.get_origin(key.type) is tuple:
        return [_normalise_path(value, key, base)]
    return _normalise_path(value, key, base)


def _normalise_path(value: Any, key: Key, base: Path) -> Any:
    if not (key.type is Path or key.field.metadata["path"]):
        return value
    if isinstance(value, list):
        return [_normalise_path(item, key, base) for item in value]
    if isinstance(value, dict):
        return {name: _normalise_path(item, key, base) for name, item in value.items()}
    if not isinstance(value, str) or not value:
        return value
    if is_url(value):
        if key.type is Path:
            raise UserError(f"{key.section}.{key.field.name}: this is a folder. run.checkpoints takes a URL.")
        return value
    place, colon, name = value.rpartition(":") if re.search(r"\.py:\w+$", value) else (value, "", "")
    path = os.path.abspath(base / os.path.expanduser(place))  # noqa: PTH100, PTH111
    # A built-in function's name is never a path, whatever lies beside the config.
    exists = "Callable" not in str(key.type) and os.path.exists(path)  # noqa: PTH110
    return (
        path + colon + name
        if Path in (key.type, *typing.get_args(key.type)) or _PATH.search(place) or exists
        else value
    )


def _explain(problems: Sequence[Any], keys: dict[str, Key]) -> Iterator[str]:
    seen = set()
    for problem in problems:
        name = ".".join(map(str, problem["loc"][1:3]))
        if name in seen:  # one for each member of a union
            continue
        seen.add(name)
        if problem["type"] == "value_error":
            yield f"{name}{': ' if name else ''}{problem['ctx']['error']}"
        elif problem["type"] == "missing" and len(problem["loc"]) == 3:
            choices = (
                typing.get_args(keys[name].type)
                if typing.get_origin(keys[name].type) is typing.Literal
                else ()
            )
            hint = (
                f"Set it to {' or '.join(choices)}." if choices else keys[name].field.metadata["description"]
            )
            yield f"{name}: this key is required. {hint}"
        else:
            yield f"{name}: {problem['msg'].replace('Input', 'the value', 1)}, not {problem['input']!r}."
