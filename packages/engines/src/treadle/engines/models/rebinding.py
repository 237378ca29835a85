"""Replaces a function of a family's file for one module, and for no other model in the process."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


def calls(module: nn.Module, name: str) -> Any:
    """The function of that name in the module's file, if its `forward` uses it."""
    forward = inspect.unwrap(type(module).forward)
    used = name in getattr(getattr(forward, "__code__", None), "co_names", ())
    return forward.__globals__.get(name) if used else None


def rebound(module: nn.Module, functions: Mapping[str, Any]) -> Callable[..., Any]:
    """The module's `forward`, with `functions` in place of those of its file, and without its decorators."""
    forward = inspect.unwrap(type(module).forward)
    names = forward.__globals__ | functions
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return types.MethodType(copy, module)
