"""Gives each metric a name that a tracker takes, and that no other metric has."""

import itertools
import re
from collections.abc import Callable, Mapping

_LONGEST = 240  # MLflow takes 250 characters, and a clash adds a few


class Names:
    """The first to ask for a name keeps it, so the same lines in the same order get the same names."""

    def __init__(self, legal: Callable[[str], str]) -> None:
        self._legal = legal
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()  # without case, as some of MLflow's databases compare them

    def __call__(self, metrics: Mapping[str, float]) -> dict[str, float]:
        new = {name: self._legal(name)[:_LONGEST].rstrip("/.") for name in metrics if name not in self._given}
        for name in sorted(new, key=lambda name: new[name] != name):  # a legal name stays as it is
            first = new[name] or "_"
            choices = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
            self._given[name] = next(choice for choice in choices if choice.casefold() not in self._taken)
            self._taken.add(self._given[name].casefold())
        return {self._given[name]: value for name, value in metrics.items()}


def printable(name: str) -> str:
    """For TensorBoard and W&B, which keeps the names that start with `_` for itself."""
    return "".join(letter if letter.isprintable() else "_" for letter in name).lstrip("_") or "unnamed"


def as_path(name: str) -> str:
    """For MLflow, which wants a normal relative path of few kinds of character."""
    parts = re.sub(r"[^\w./ :-]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(re.sub(r"^\.", "_", part) for part in parts if part)
