"""Finds and checks what a row holds: columns, messages and images."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from treadle.protocol import UserError
from treadle.trainer.data.files import Cells, name_in
from treadle.trainer.data.pictures import MARKER, Source, sources_of
from treadle.trainer.storage import is_url

Row = dict[str, Any]
Message = dict[str, Any]


def lookup(row: Any, key: str) -> Any:
    """A column, or with dots an entry inside one. None if there is no value."""
    if key in row:
        value = None if isinstance(row, Cells) and not row[key] else row[key]
    else:
        value = row
        for part in key.split("."):
            if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                value = value[int(part)]
            else:
                value = value.get(part) if isinstance(value, dict) else None
    return value if is_present(value) else None


def is_present(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # pandas' missing value


def missing(place: str, row: Row, column: str, key: str) -> UserError:
    present = ", ".join(str(name) for name in row if lookup(row, name) is not None) or "nothing"
    return UserError(f"{place}: no value for {column!r}; the row has {present}. Add it, or set {key}.")


def data_source(row: Row, source: object) -> str:
    if named := lookup(row, "data_source"):
        return str(named)
    return _name_of(source) if isinstance(source, str) else "data"


@functools.cache  # it is asked when a row is drawn, and by then the source may be gone
def _name_of(source: str) -> str:
    return name_in(source).stem if is_url(source) or os.path.exists(source) else source  # noqa: PTH110


def images_of(place: str, row: Row, source: object, text: Any, *, sees: bool) -> tuple[Source, ...]:
    """`text` is what shows them, and `sees` whether the model takes any."""
    if row.get("videos"):
        raise UserError(f"{place}: the row has videos, and only text and images are supported.")
    if row.get("images") and not sees:
        raise UserError(f"{place}: the row has images, and treadle gives this model only text.")
    if row.get("images"):
        folder = Path(str(source)).parent if os.path.isfile(str(source)) else Path()  # noqa: PTH113
        return sources_of(place, row["images"], folder)
    if sees and MARKER in str(text):
        raise UserError(
            f"{place}: the prompt shows {MARKER}, and the column 'images' has none; "
            f"the row has {', '.join(row)}."
        )
    return ()


def as_messages(
    place: str, key: str, value: Any, *, role: str = "user", shows: bool = False
) -> list[Message]:
    """The value of the column `key`, as messages whose content is text. Text is one message of `role`."""
    if isinstance(value, str):
        if not value.strip():
            raise UserError(f"{place}: {key!r} is empty.")
        return [{"role": role, "content": encodable(place, value)}]
    if isinstance(value, list) and value and all(map(_is_plain, value)):
        return list(map(dict, value))
    if not isinstance(value, list) or not value or not all(map(_is_message, value)):
        raise UserError(
            f"{place}: {key!r} must be text, or messages with a role and content, not {value!r:.80}."
        )
    return [_as_text(place, message, shows=shows) for message in value]


def outline(place: str, messages: list[Message]) -> tuple[str | None, list[str]]:
    """The shape and the texts of a `Draft`. Messages that hold more than a role and text have no shape."""
    shape, texts = "", []
    for message in messages:
        if not _is_plain(message):
            return None, []
        shape += f"{message['role']!r} "
        texts.append(encodable(place, message["content"]))
    return shape, texts


def templated(place: str, tokenizer: Any, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The text that the chat template makes of `messages`."""
    if not tokenizer.chat_template:
        raise no_template(place)
    try:
        text = tokenizer.apply_chat_template(list(messages), tokenize=False, **variables)
    except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
        raise UserError(f"{place}: the chat template (data.chat_template) fails: {error}") from None
    return encodable(place, text)


def no_template(place: str) -> UserError:
    return UserError(f"{place}: the tokenizer has no chat template for messages. Set data.chat_template.")


def encodable(place: str, text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: the text holds half of a Unicode surrogate pair.") from None
    return text


def _as_text(place: str, message: dict[str, Any], *, shows: bool) -> dict[str, Any]:
    # Parquet gives every message the fields of all the others, as nulls.
    message = {name: part for name, part in message.items() if part is not None}
    if isinstance(parts := message.get("content"), list):  # most templates would print the list itself
        if shows:
            parts = [
                {"text": MARKER} if isinstance(x, dict) and x.get("type") == "image" else x for x in parts
            ]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise UserError(
                f"{place}: a message has a part that is not text. Images go in the column 'images'."
            )
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _is_plain(message: Any) -> bool:
    """Nearly all are, and a large file is read sooner for knowing it."""
    return (
        type(message) is dict
        and len(message) == 2
        and type(message.get("role")) is type(message.get("content")) is str
    )


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and "role" in message
        and (message.get("content"), message.get("tool_calls")) != (None, None)
    )
