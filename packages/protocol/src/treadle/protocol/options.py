"""Declares a field of an options dataclass."""

import dataclasses
from typing import Any


def option(default: Any, meaning: str, *, path: bool = False, **bounds: float) -> Any:
    """A dataclass field with its one-line meaning and its bounds (`gt`, `ge`, `lt`, `le`, `min_length`).

    The default `...` makes it required, and a class makes a new instance the default. `path`
    marks text that may name a file. The metadata has pydantic's names, so a config is validated
    without this package importing pydantic.
    """
    metadata = {"description": meaning, "path": path, **bounds}
    if default is ...:
        return dataclasses.field(metadata=metadata)
    if isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
