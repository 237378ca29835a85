"""Calls a built-in or a user's function with the inputs that it names, and the config's options."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from treadle.protocol import UserError
from treadle.rollout.rewards import describe_error, load_function
from treadle.trainer.shipping import relocated

Named = str | Callable[..., Any]


class Plugin:
    """A parameter is an input if it is one of `offered`, else an option if it has a default or is
    keyword-only, else a column of the data.

    Args:
        key: the config's key that names the function.
        options: those that the function does not take are left for `refuse_unknown_options`.
    """

    def __init__(
        self,
        key: str,
        named: Named,
        builtins: Mapping[str, Callable[..., Any]],
        options: Mapping[str, Any],
        offered: Collection[str],
    ) -> None:
        self.key = key
        self.builtin = isinstance(named, str) and named in builtins
        self.name = named if isinstance(named, str) else getattr(named, "__name__", repr(named))
        self._from_file = isinstance(named, str) and not self.builtin
        self._function = builtins[self.name] if self.builtin else _load(key, named, builtins)
        self.inputs: list[str] = []
        self.columns: list[str] = []
        self.option_names: list[str] = []
        self._options: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            required = parameter.default is parameter.empty
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise UserError(
                    f"{key}: {self.name} must name each input and option, and cannot take *{name}."
                )
            if name in offered:
                self.inputs.append(name)
            elif name in options:
                self.option_names.append(name)
                self._options[name] = _checked(f"{key}_options.{name}", options[name], parameter.annotation)
            elif not required:
                self.option_names.append(name)
            elif parameter.kind is parameter.KEYWORD_ONLY:
                raise UserError(f"{key}_options.{name}: {self.name} needs this option.")
            else:
                self.columns.append(name)

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads a function of the user's file itself, since it cannot import that by name."""
        return vars(self) | ({"_function": None} if self._from_file else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._from_file:
            self._function = _load_once(self.key, relocated(self.name), ())

    def __call__(self, given: Mapping[str, Any]) -> Any:
        inputs = {name: given[name] for name in self.inputs if name in given}
        inputs |= {name: given[f"column/{name}"] for name in self.columns}
        try:
            return self._function(**inputs, **self._options)
        except Exception as error:
            if self.builtin or isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(f"{self.key}: {self.name} failed: {describe_error(error)}") from error


def refuse_unknown_options(options: Mapping[str, Any], *plugins: Plugin) -> None:
    known = dict.fromkeys(name for plugin in plugins for name in plugin.option_names)
    for name in options:
        if name not in known:
            first, takes = plugins[0], ", ".join(known) or "none"
            raise UserError(f"{first.key}_options.{name}: unknown option. {first.name} takes {takes}.")


def _load(key: str, named: Named, builtins: Collection[str]) -> Callable[..., Any]:
    if not isinstance(named, str):
        return named
    if ":" not in named:
        raise UserError(
            f"{key}: {named!r} is not one of {', '.join(builtins)}. Name your own as file.py:name."
        )
    try:
        return load_function(named)
    except Exception as error:  # whatever the user's file raises
        raise UserError(f"{key}: cannot load {named}: {describe_error(error)}") from None


_load_once = functools.cache(_load)


def _checked(key: str, value: Any, annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    import pydantic  # a config that is built in Python may do without it

    strictness = pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        return pydantic.TypeAdapter(list[annotation], config=strictness).validate_python([value])[0]
    except pydantic.ValidationError as error:
        raise UserError(
            f"{key}: {error.errors()[0]['msg'].replace('Input', 'the value', 1)}, not {value!r}."
        ) from None
