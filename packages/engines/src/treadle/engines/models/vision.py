"""Gives a vision-language model its images, in any layout of tokens.

Each placeholder is *marked*: it becomes a negative number that names its image and its part of it. Whatever
compares tokens, such as a prefix tree, then tells images apart, and any slice of a row knows what it shows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.protocol import Image

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Their features replace placeholders, and their text attends causally. No probe of text could show that.
FAMILIES = ("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_PARTS = 2**20  # the most placeholders of one image
_KEYS = 2**42


def takes_images(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILIES


def tower_of(model: PreTrainedModel) -> list[nn.Module]:
    """The vision tower and its projection, if there is one."""
    if not takes_images(model.config):
        return []
    return [module for module in model.base_model.children() if module is not model.get_decoder()]


def mark_images(tokens: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """A whole row with its images' placeholders marked."""
    marked = tokens.astype(np.int64)
    if images:
        marks = np.concatenate([~(image.key % _KEYS * _PARTS + np.arange(image.size)) for image in images])
        places = np.flatnonzero(marked == images[0].placeholder)
        if len(places) < len(marks):
            raise ValueError(f"a row's images take {len(marks)} placeholders, and it has {len(places)}")
        marked[places[: len(marks)]] = marks
    return marked


def grid_positions(marked: np.ndarray, images: Iterable[Image]) -> np.ndarray | None:
    """`[3, tokens]`: Qwen-VL's time, row and column for the start of a row. None if no image has a grid."""
    grids = {image.key % _KEYS: image for image in images if image.columns}
    if not grids:
        return None
    steps, plane = (marked >= 0).astype(np.int64), np.zeros((3, len(marked)), np.int64)
    for start in np.flatnonzero((marked < 0) & (~marked % _PARTS == 0)):
        image = grids[~marked[start] // _PARTS]
        rows, columns = np.divmod(np.arange(image.size)[: len(marked) - start], image.columns or 1)
        plane[1:, start : start + len(rows)] = rows, columns
        steps[start + len(rows) - 1] = max(rows.max(), columns.max()) + 1
    return steps.cumsum() - steps + plane


@dataclass(frozen=True)
class Pictures:
    """The model's argument `pictures`: which flat input positions show which parts of which images."""

    images: list[Image]
    places: np.ndarray  # rising
    parts: np.ndarray  # for each place, an index into the images' features, end to end

    @classmethod
    def unmark(cls, marked: np.ndarray, images: Iterable[Image]) -> tuple[np.ndarray, Pictures | None]:
        """The plain ids of any marked tokens, and their pictures if they have any."""
        if not len(places := np.flatnonzero(marked < 0)):
            return marked, None
        keys, parts = np.divmod(~marked.ravel()[places], _PARTS)
        distinct, which = np.unique(keys, return_inverse=True)
        known = {image.key % _KEYS: image for image in images}
        shown = [known[key] for key in distinct.tolist()]
        starts = np.cumsum([0, *(image.size for image in shown)])
        return np.where(marked < 0, shown[0].placeholder, marked), cls(shown, places, starts[which] + parts)

    def between(self, start: int, end: int) -> Pictures | None:
        """Those of a slice of the positions. It has only the images that it shows."""
        kept = (self.places >= start) & (self.places < end)
        if not kept.any():
            return None
        parts, sizes = self.parts[kept], np.array([image.size for image in self.images])
        owners = np.searchsorted(sizes.cumsum(), parts, side="right")
        shown = np.isin(np.arange(len(sizes)), owners)
        images = list(itertools.compress(self.images, shown))
        return Pictures(images, self.places[kept] - start, parts - (sizes * ~shown).cumsum()[owners])

    def features(self, model: PreTrainedModel, device: torch.device) -> tuple[Tensor, Tensor]:
        """The places, and `[levels, places, width]`.

        Level 0 replaces the embeddings. Qwen3-VL adds each further one to the output of a layer.
        """
        see = functools.partial(_features, model, device)
        if torch.is_grad_enabled():  # the tower's activations are in no memory plan, so few are kept
            see = functools.partial(checkpoint, see, use_reentrant=False, preserve_rng_state=False)
        places, parts = (torch.from_numpy(array).to(device) for array in (self.places, self.parts))
        return places, torch.cat([see(image) for image in self.images], 1)[:, parts]


def plug_in_images(model: PreTrainedModel) -> None:
    """The outer model sees only text, so a placeholder that was sampled is a token like any other."""

    def show(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if (pictures := kwargs.pop("pictures", None)) is not None:
            text = kwargs["inputs_embeds"]
            places, features = pictures.features(model, text.device)
            first, *deeper = features.to(text.dtype)
            kwargs["inputs_embeds"] = text.flatten(0, 1).index_copy(0, places, first).view_as(text)
            if deeper:
                mask = torch.zeros(text.shape[:2], dtype=torch.bool, device=text.device)
                mask.view(-1)[places] = True
                kwargs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
        return args, kwargs

    model.get_decoder().register_forward_pre_hook(show, with_kwargs=True)


def _features(model: PreTrainedModel, device: torch.device, image: Image) -> Tensor:
    arrays = {name: torch.tensor(array, device=device) for name, array in image.arrays.items()}
    output = model.get_image_features(**arrays, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    joined = (level if isinstance(level, Tensor) else torch.cat(list(level)) for level in levels)
    features = torch.stack([level.flatten(0, -2) for level in joined])
    if features.shape[1] != image.size:
        raise ValueError(f"an image has {image.size} placeholders and {features.shape[1]} features")
    return features
