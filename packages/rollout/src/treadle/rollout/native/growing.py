"""Lets transformers' cache take a token without copying all the earlier ones."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE = 64  # tokens


class _Tape:
    """`[rows, heads, tokens, size]` as the start of a longer tensor."""

    def __init__(self) -> None:
        self._whole: Tensor | None = None

    def extended(self, held: Tensor, new: Tensor) -> Tensor:
        """`held` and then `new`. After the first call, `held` is what the last one gave."""
        start, end = held.shape[-2], held.shape[-2] + new.shape[-2]
        if self._whole is None or end > self._whole.shape[-2]:
            self._whole = new.new_empty(*new.shape[:-2], end + _SPARE, new.shape[-1])
            self._whole[..., :start, :] = held
        self._whole[..., start:end, :] = new
        return self._whole[..., :end, :]


class _GrowingLayer(DynamicLayer):
    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(vars(filled))
        self._tapes = _Tape(), _Tape()

    @torch.compiler.disable
    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys: Any = self._tapes[0].extended(self.keys, key_states)
        self.values: Any = self._tapes[1].extended(self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._tapes = _Tape(), _Tape()


def grow_in_place(cache: Any) -> None:
    """For the layers of plain attention in a cache that holds its prompts."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _GrowingLayer(layer)
