"""Turns a picture into a model's placeholders and its vision tower's arguments."""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from treadle.engines.models.loading import ModelOptions, load_config, load_tokenizer
from treadle.protocol import Image, UserError


class ImageProcessor:
    """The model's own image processor, with `model.image_options`. It needs no torchvision."""

    def __init__(self, options: ModelOptions) -> None:
        config = load_config(options)
        self.placeholder: int = config.image_token_id
        try:
            plain = transformers.AutoImageProcessor.from_pretrained(options.path)
            self._images = type(plain).from_pretrained(options.path, **options.image_options)
        except Exception as error:  # files and settings fail with exception classes of every library
            raise UserError(
                f"model.path: cannot load the image processor of {options.path}: {error}"
            ) from error
        if unknown := options.image_options.keys() - plain.to_dict().keys():
            raise UserError(
                f"model.image_options.{min(unknown)}: the image processor has no such setting. "
                f"Its limits on an image are in `size`, which is {plain.to_dict().get('size')}."
            )
        self._tiles: Any = None  # it writes other tokens between the tiles of an image
        if config.model_type == "idefics3":
            side = self._images.max_image_size["longest_edge"]
            if side % (step := config.vision_config.patch_size * config.scale_factor):
                raise UserError(f"model.image_options.max_image_size: this must be a multiple of {step}.")
            self._tiles = transformers.Idefics3Processor(
                self._images, load_tokenizer(options), image_seq_len=(side // step) ** 2
            )

    def __call__(self, picture: Any, *, png: bool = False) -> Image:
        """For a PIL image in RGB. Its tokens replace the one placeholder that a chat template writes."""
        columns = None
        if self._tiles:
            text = self._tiles.tokenizer.decode([self.placeholder])
            output = self._tiles(text=[text], images=[[picture]], add_special_tokens=False)
            tokens, names = (
                [int(token) for token in output["input_ids"][0]],
                ("pixel_values", "pixel_attention_mask"),
            )
        else:
            output, names = self._images(images=[picture]), ("pixel_values", "image_grid_thw")
            rows, columns = (
                int(count) // self._images.merge_size for count in output["image_grid_thw"][0][1:]
            )
            tokens = [self.placeholder] * (rows * columns)
        arrays = {name: np.asarray(output[name]) for name in names if name in output}
        digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()
        file = io.BytesIO()
        if png:
            picture.save(file, "PNG", compress_level=1)
        return Image(int.from_bytes(digest[:8]), self.placeholder, tokens, arrays, columns, file.getvalue())

    def save(self, path: Path) -> None:
        (self._tiles or self._images).save_pretrained(path)
