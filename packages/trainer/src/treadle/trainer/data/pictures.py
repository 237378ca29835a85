"""Finds, checks and decodes the images of a row."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from treadle.engines.models import ImageProcessor
from treadle.protocol import UserError

MARKER = "<image>"  # where a prompt's text shows its next image
Source = bytes | Path  # a file's content, or its name

_MOST_PIXELS = 50_000_000
_MOST_BYTES = 200_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def sources_of(place: str, images: Any, folder: Path) -> tuple[Source, ...]:
    """The column `images`, whose paths start at `folder`."""
    found: list[Source] = []
    for number, image in enumerate(images if isinstance(images, list) else [images], 1):
        if hasattr(image, "getbands"):  # Pillow's, in rows from Python
            _as_rgb(image).save(file := io.BytesIO(), "PNG")
            image = file.getvalue()
        if isinstance(image, dict):  # as `datasets` and verl store them
            image = image.get("bytes") or image.get("path") or image.get("image")
        if isinstance(image, str) and not re.match(r"data:|\w+://", name := image.removeprefix("file://")):
            image = (folder / name).absolute()
        if not isinstance(image, bytes | Path):
            raise UserError(
                f"{place}, image {number}: this must be bytes or a local path, not {image!r:.60}."
            )
        found.append(image)
    return tuple(found)


def identity_of(tokens: np.ndarray, sources: tuple[Source, ...]) -> bytes:
    """Checkpoints hold a digest of this, so it can never change."""
    images = (each if isinstance(each, bytes) else each.name.encode(errors="replace") for each in sources)
    return b"".join([tokens.tobytes(), b"\xff" * 4, *images])


def decode(place: str, sources: tuple[Source, ...]) -> list[Any]:
    """PIL images in RGB. An enormous one is refused from its header."""
    import PIL.Image  # an extra

    pictures = []
    for number, source in enumerate(sources, 1):
        where = f"{place}, image {number}" + (f" ({source})" if isinstance(source, Path) else "")
        try:
            if isinstance(source, Path) and not source.is_file():
                raise FileNotFoundError("there is no such file")
            if (source.stat().st_size if isinstance(source, Path) else len(source)) > _MOST_BYTES:
                raise UserError(f"{where}: the file has over {_MOST_BYTES:,} bytes.")
            warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)  # our limit is the lower one
            with PIL.Image.open(
                source if isinstance(source, Path) else io.BytesIO(source), formats=_FORMATS
            ) as image:
                _check_size(where, image)
                pictures.append(_as_rgb(image))
        except PIL.Image.DecompressionBombError:
            raise UserError(f"{where}: it has over {_MOST_PIXELS:,} pixels. Make it smaller.") from None
        except PIL.UnidentifiedImageError:
            raise UserError(f"{where}: it is none of {', '.join(_FORMATS)}.") from None
        except UserError:
            raise
        except Exception as error:  # decoders fail in every way on a damaged file
            raise UserError(f"{where}: cannot read it: {error}") from None
    return pictures


def as_parts(message: dict[str, Any], *, shows: bool) -> dict[str, Any]:
    """The form that the templates of vision-language models read. With `shows`, markers become images."""
    if not isinstance(text := message.get("content"), str):
        return message
    parts: list[dict[str, str]] = []
    for index, piece in enumerate(text.split(MARKER) if shows else [text]):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
    return message | {"content": parts or [{"type": "text", "text": ""}]}


class Placeholders:
    """Gives each image its tokens in a prompt. They depend only on its size, so few images are processed."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._of_size: dict[tuple[int, int], list[int]] = {}

    def expand(self, place: str, tokens: list[int], sources: tuple[Source, ...]) -> list[int]:
        placeholder = self._processor.placeholder
        if (count := tokens.count(placeholder)) != len(sources):
            raise UserError(
                f"{place}: the row has {len(sources)} images, and its prompt shows {count}. "
                f"Write {MARKER} once for each."
            )
        runs = iter([self._tokens(place, picture) for picture in decode(place, sources)])
        return [each for token in tokens for each in (next(runs) if token == placeholder else [token])]

    def _tokens(self, place: str, picture: Any) -> list[int]:
        if picture.size not in self._of_size:
            try:
                self._of_size[picture.size] = self._processor(picture).tokens
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(
                    f"{place}: the image processor (model.image_options) fails: {error}"
                ) from None
        return self._of_size[picture.size]


def _check_size(where: str, image: Any) -> None:
    if image.width * image.height > _MOST_PIXELS:
        raise UserError(f"{where}: it has over {_MOST_PIXELS:,} pixels. Make it smaller.")


def _as_rgb(image: Any) -> Any:
    """Upright, and with white behind whatever is transparent."""
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its values have no known range. Save it with 8 or 16 bits a value.")
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
