"""Servers process images by themselves, and expand one placeholder into each image's tokens."""

import base64
from collections.abc import Sequence

from treadle.protocol import Image, UserError


def collapsed(tokens: Sequence[int], images: Sequence[Image]) -> Sequence[int]:
    """`tokens` with one placeholder for each image."""
    done, rest = [], list(tokens)
    for image in images:
        start = rest.index(image.placeholder) - image.tokens.index(image.placeholder)
        done += [*rest[:start], image.placeholder]
        rest = rest[start + len(image.tokens) :]
    return done + rest


def as_url(image: Image) -> str:
    return "data:image/png;base64," + base64.b64encode(image.png).decode()


def check_expanded(server: str, tokens: Sequence[int], count: int) -> None:
    """`count` is the length of the prompt as the server has expanded it."""
    if count != len(tokens):
        raise UserError(
            f"{server} makes {count:,} tokens of a prompt with images, and treadle {len(tokens):,}. "
            "Its image processor needs the same settings, which are model.image_options."
        )
