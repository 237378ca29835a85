"""An image, ready for a model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Image:
    """A row's images take its first placeholders, in order. Any later placeholder is an ordinary token."""

    key: int  # a digest of the picture
    placeholder: int  # the token id that stands for a part of it
    tokens: list[int]  # what stands for it in a prompt: placeholders, and for some models others between them
    arrays: Mapping[str, np.ndarray]  # the vision tower's arguments, for this image alone
    columns: int | None = None  # of its grid of placeholders, if the model gives them positions in a plane
    png: bytes = b""  # the picture itself, for a sampler that processes it by itself

    @functools.cached_property
    def size(self) -> int:
        """How many placeholders it takes."""
        return self.tokens.count(self.placeholder)
