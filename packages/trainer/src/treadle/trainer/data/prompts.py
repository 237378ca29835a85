"""Checks rows and turns them into tokenised prompts."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from treadle.engines.models import ImageProcessor
from treadle.protocol import UserError
from treadle.trainer.config import DataOptions
from treadle.trainer.data.files import read_rows
from treadle.trainer.data.pictures import MARKER, Placeholders, Source, as_parts, sources_of

_ANSWER_KEYS = ("reward_model.ground_truth", "answer")
_CHUNK = 1024  # rows that are tokenised at once


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str  # the file and row
    tokens: np.ndarray
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    columns: dict[str, Any]  # those that the algorithm reads
    messages: Sequence[dict[str, Any]] = ()  # text is one message of the user
    images: tuple[Source, ...] = ()


class PromptMaker:
    """Reads `data.train` or `data.val`.

    Args:
        context: the most tokens that the model takes, if there is a limit.
        needs_answer: whether the reward cannot do without `ground_truth`.
        tools: the schemas that the chat template shows.
        processor: that of a model which takes images.
    """

    def __init__(
        self,
        options: DataOptions,
        tokenizer: Any,
        context: int | None,
        *,
        needs_answer: bool,
        tools: Sequence[dict[str, Any]] = (),
        processor: ImageProcessor | None = None,
    ) -> None:
        self._placeholders = Placeholders(processor) if processor else None
        self._options = options
        self._tokenizer = tokenizer
        self._context = context
        self._variables = {"add_generation_prompt": True, **options.chat_template_kwargs}
        self._variables |= {"tools": list(tools)} if tools else {}
        self._needs_answer = needs_answer or options.answer_key is not None
        self._has_template = bool(tokenizer.chat_template)

    def read(
        self, split: str, max_tokens: int | None, columns: Sequence[str] = ()
    ) -> tuple[list[Prompt], int]:
        """The prompts that leave room for `max_tokens`, and the number of those that were dropped.

        An agent's episode ends when the context is full, so it has no `max_tokens`.
        """
        limit, why = self._limit(max_tokens)
        sources = getattr(self._options, split) or ()
        prompts: list[Prompt] = []
        dropped = 0
        for source in [sources] if isinstance(sources, str) else sources:
            before = len(prompts) + dropped
            for prompt in self._prompts(source, split, columns):
                if limit is None or len(prompt.tokens) <= limit:
                    prompts.append(prompt)
                elif self._options.overlong == "drop":
                    dropped += 1
                else:
                    raise UserError(
                        f"{prompt.place}: the prompt has {len(prompt.tokens):,} tokens, over {why}.\n"
                        "Raise the limit, or set data.overlong=drop to leave such rows out."
                    )
            if len(prompts) + dropped == before:
                raise UserError(f"data.{split}: {source} has no rows.")
        if dropped and not prompts:
            raise UserError(f"data.{split}: all {dropped:,} prompts are over {why}.")
        return prompts, dropped

    def _limit(self, max_tokens: int | None) -> tuple[int | None, str]:
        limit = self._options.max_prompt_tokens
        if self._context is None or (limit is not None and limit + (max_tokens or 1) <= self._context):
            return limit, f"data.max_prompt_tokens ({limit or 0:,})"
        if max_tokens is None:
            return (
                self._context - 1,
                f"what leaves room for a reply in agent.context_tokens ({self._context:,})",
            )
        if max_tokens >= self._context:
            raise UserError(
                f"rollout.max_tokens or validation.max_tokens: {max_tokens:,} leaves no room for a prompt "
                f"in the model's context of {self._context:,} tokens. Lower it."
            )
        limit = self._context - max_tokens
        return limit, (
            f"the {limit:,} that data.max_prompt_tokens can be "
            f"(the model's context of {self._context:,}, less max_tokens of {max_tokens:,})"
        )

    def _prompts(self, source: str, split: str, columns: Sequence[str]) -> Iterator[Prompt]:
        rows = read_rows(source, split)
        while chunk := list(itertools.islice(rows, _CHUNK)):
            texts = [self._render(place, row) for place, row in chunk]
            # A chat template writes its own special tokens.
            for templated, run in itertools.groupby(zip(texts, chunk, strict=True), lambda pair: pair[0][1]):
                rendered, placed = zip(*run, strict=True)
                encoded = self._tokenizer(
                    [text for text, _, _ in rendered], add_special_tokens=not templated, verbose=False
                )
                for tokens, (*_, messages), (place, row) in zip(
                    encoded["input_ids"], rendered, placed, strict=True
                ):
                    if not tokens:
                        raise UserError(f"{place}: the prompt has no tokens.")
                    yield self._prompt(place, row, tokens, messages, source, columns)

    def _render(self, place: str, row: dict[str, Any]) -> tuple[str, bool, list[dict[str, Any]]]:
        """The prompt's text, whether the chat template made it, and its messages."""
        key = self._options.prompt_key
        if (value := _lookup(row, key)) is None:
            raise _missing(place, row, key, "data.prompt_key")
        if row.get("videos"):
            raise UserError(f"{place}: the row has videos, and only text and images are supported.")
        if (shows := bool(row.get("images"))) and not self._placeholders:
            raise UserError(f"{place}: the row has images, and treadle gives this model only text.")
        if self._placeholders and not shows and MARKER in str(value):
            raise UserError(
                f"{place}: the prompt shows {MARKER}, and the column 'images' has none; "
                f"the row has {', '.join(row)}."
            )
        if isinstance(value, str):
            if not value.strip():
                raise UserError(f"{place}: {key!r} is empty.")
            value = [{"role": "user", "content": _encodable(place, value)}]
            if self._options.raw_text or not self._has_template:
                return value[0]["content"], False, value
        if not isinstance(value, list) or not value or not all(map(_is_message, value)):
            raise UserError(
                f"{place}: {key!r} must be text, or messages with a role and content, not {value!r:.80}."
            )
        if not self._has_template:
            raise UserError(
                f"{place}: the tokenizer has no chat template for messages. Set data.chat_template."
            )
        messages = [_as_text(place, message, shows=shows) for message in value]
        given = [as_parts(message, shows=shows) for message in messages] if self._placeholders else messages
        try:
            text = self._tokenizer.apply_chat_template(given, tokenize=False, **self._variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{place}: the chat template (data.chat_template) fails: {error}") from None
        return _encodable(place, text), True, messages

    def _prompt(
        self,
        place: str,
        row: dict[str, Any],
        tokens: list[int],
        messages: list[dict[str, Any]],
        source: str,
        columns: Sequence[str],
    ) -> Prompt:
        keys = (self._options.answer_key,) if self._options.answer_key else _ANSWER_KEYS
        answer = next((value for key in keys if _is_present(value := _lookup(row, key))), None)
        if answer is None and self._needs_answer:
            raise _missing(place, row, keys[-1], "data.answer_key")
        if not isinstance(extra := row.get("extra_info") or {}, dict):
            raise UserError(f"{place}: 'extra_info' must be an object, not {extra!r:.60}.")
        data_source = row.get("data_source") or (Path(source).stem if os.path.exists(source) else source)  # noqa: PTH110
        values = {name: _column(place, extra | row, name, source) for name in columns}
        images: tuple[Source, ...] = ()
        if self._placeholders and row.get("images"):
            folder = Path(source).parent if os.path.isfile(source) else Path()  # noqa: PTH113
            images = sources_of(place, row["images"], folder)
            tokens = self._placeholders.expand(place, tokens, images)
        ids = np.array(tokens, np.int32)
        return Prompt(place, ids, str(data_source), answer, extra, values, messages, images)


def _is_present(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # pandas' missing value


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


def _lookup(row: Any, key: str) -> Any:
    """A column, or with dots an entry inside one."""
    if key in row:
        return row[key]
    for part in key.split("."):
        row = row.get(part) if isinstance(row, dict) else None
    return row


def _missing(place: str, row: dict[str, Any], column: str, key: str) -> UserError:
    present = ", ".join(name for name, value in row.items() if value is not None) or "nothing"
    return UserError(f"{place}: no value for {column!r}; the row has {present}. Add it, or set {key}.")


def _column(place: str, row: dict[str, Any], name: str, source: str) -> Any:
    value: Any = row.get(name)
    if not _is_present(value):
        raise UserError(
            f"{place}: algorithm.advantage or algorithm.loss takes {name!r}, "
            "which is neither one of the inputs that treadle offers nor a column of this row."
        )
    if source.lower().endswith((".csv", ".tsv")):  # all their cells are text
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and "role" in message
        and (message.get("content"), message.get("tool_calls")) != (None, None)
    )


def _encodable(place: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: the prompt holds half of a Unicode surrogate pair.") from None
    return text
