"""Applies `data.prompt_template` and `data.system_prompt`."""

import json
import re
import string
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.config import DataOptions
from treadle.trainer.data.rows import Message, Row, lookup, missing

_BRACES = "Write {{ and }} for braces that are text."


class Wording:
    def __init__(self, options: DataOptions) -> None:
        self._key = options.prompt_key
        self._system = options.system_prompt
        self._pieces = [] if options.prompt_template is None else _parse(options.prompt_template)

    def prompt(self, place: str, row: Row) -> Any:
        """The row's prompt after the template, or None."""
        prompt = lookup(row, self._key)
        if self._pieces and isinstance(prompt, list):
            return self.reworded(place, row, prompt)
        return self._filled(place, row) if self._pieces else prompt

    def reworded(self, place: str, row: Row, messages: list[Any]) -> list[Any]:
        """The user's last message is rewritten. In the template, the prompt's column stands for its text."""
        if not self._pieces:
            return messages
        for index, message in reversed(list(enumerate(messages))):
            match message:
                case {"role": "user", "content": str(text)}:
                    content = self._filled(place, type(row)(row | {self._key: text}))
                    return [*messages[:index], message | {"content": content}, *messages[index + 1 :]]
        raise UserError(f"{place}: data.prompt_template needs a message of the user whose content is text.")

    def with_system(self, messages: list[Message]) -> list[Message]:
        """A row's own system message stands."""
        if self._system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._system}, *messages]

    def _filled(self, place: str, row: Row) -> str:
        """In one pass, so that braces in a row's text stay text."""
        parts = []
        for text, column in self._pieces:
            value = lookup(row, column) if column else ""
            if value is None and row.get(column) != "":
                raise UserError(f"{missing(place, row, column, 'data.prompt_template')} {_BRACES}")
            if isinstance(value, list | dict):
                value = json.dumps(value, ensure_ascii=False, default=str)
            parts += [text, "" if value is None else str(value)]
        return "".join(parts)


def _parse(template: str) -> list[tuple[str, str]]:
    """Each stretch of text, and the column after it. The syntax is `str.format`'s, and `{}` is text."""
    try:
        fields = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"data.prompt_template: {error}. {_BRACES}") from None
    pieces = []
    for text, name, layout, conversion in fields:
        if layout or conversion:
            raise UserError(
                f"data.prompt_template: the braces around {name} hold more than a name. {_BRACES}"
            )
        pieces.append((text + "{}" * (name == ""), re.sub(r"\[(.+?)\]", r".\1", name or "")))
    if not any(column for _, column in pieces):
        raise UserError(
            "data.prompt_template: it names no column, so all prompts would be the same. Write {COLUMN}."
        )
    return pieces
