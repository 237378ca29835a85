"""What `--config-name` and `--config-path` name: one of verl's configs, or a file of the user's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from treadle.protocol import UserError
from treadle.trainer.verl.grammar import leaves, parse_value

_MEGATRON = {"model_engine": "megatron"}
_DAPO = {"reward.reward_manager.name": "dapo", "trainer.project_name": "verl-dapo"}
_ONE_STEP_OFF = {"rollout.nnodes": 1, "algorithm.rollout_correction.bypass_mode": True}

# How each of verl's own configs differs from the defaults.
_STOCK: dict[str, dict[str, Any]] = {
    "ppo_trainer": {},
    "ppo_megatron_trainer": _MEGATRON,
    "dapo_trainer": _DAPO,
    "dapo_megatron_trainer": _DAPO | _MEGATRON,
    "one_step_off_ppo_trainer": _ONE_STEP_OFF,
    "one_step_off_ppo_megatron_trainer": _ONE_STEP_OFF | _MEGATRON,
}


def read_config(folder: Path | None, name: str) -> Iterator[tuple[str, Any]]:
    """Its keys and values, of which the later ones win."""
    name = name.removesuffix(".yaml")
    if folder and (file := folder.expanduser() / f"{name}.yaml").is_file():
        yield from _read(file, "", ())
    elif name in _STOCK:
        yield from _STOCK[name].items()
    else:
        place = f"no file in {folder}" if folder else "without --config-path no file"
        raise UserError(f"--config-name: {name} is {place}, and none of {', '.join(_STOCK)}.")


def _read(file: Path, section: str, parents: tuple[Path, ...]) -> Iterator[tuple[str, Any]]:
    if file.resolve() in parents:
        raise UserError(f"{file}: its defaults lead back to it.")
    try:
        tree = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{file}: cannot be read: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{file} must hold sections such as `trainer:`.")
    entries = tree.pop("defaults", None) or []
    parents = (*parents, file.resolve())
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            yield from ((key, _number(value)) for key, value in leaves(section, tree) if value != "???")
            continue
        group, name = next(iter(entry.items())) if isinstance(entry, dict) else ("", entry)
        if "@" in str(name):  # a file, and the section that it fills
            name, at, inner = name.partition("@")
            group = at + inner
        group, _, inner = group.removeprefix("override ").partition("@")
        inner = ".".join(filter(None, [section, inner or group]))
        other = file.parent / group / f"{str(name).removesuffix('.yaml')}.yaml"
        if other.is_file() and group != "model_engine":
            yield from _read(other, inner, parents)
        elif not group and str(name).removesuffix(".yaml") in _STOCK:
            yield from read_config(None, name)
        else:
            yield group if group == "model_engine" else f"{group}@{inner}", name


def _number(value: Any) -> Any:
    """YAML 1.1 reads 1e-6 as text, and Hydra does not."""
    if isinstance(value, str) and value[:1].isdigit() and isinstance(number := parse_value(value), float):
        return number
    return value
