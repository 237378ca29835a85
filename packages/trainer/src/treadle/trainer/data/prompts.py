"""Checks rows and turns them into tokenised prompts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from treadle.engines.models import ImageProcessor
from treadle.protocol import UserError
from treadle.trainer.config import DataOptions
from treadle.trainer.data.files import read_rows
from treadle.trainer.data.pictures import Placeholders, Source, as_parts
from treadle.trainer.data.rows import (
    as_messages,
    data_source,
    encodable,
    images_of,
    is_present,
    lookup,
    missing,
)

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
            texts = [self._render(place, row, source) for place, row in chunk]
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

    def _render(self, place: str, row: dict[str, Any], source: str) -> tuple[str, bool, list[dict[str, Any]]]:
        """The prompt's text, whether the chat template made it, and its messages."""
        key = self._options.prompt_key
        if (value := lookup(row, key)) is None:
            raise missing(place, row, key, "data.prompt_key")
        shows = bool(images_of(place, row, source, value, sees=bool(self._placeholders)))
        messages = as_messages(place, key, value, shows=shows)
        if isinstance(value, str) and (self._options.raw_text or not self._has_template):
            return value, False, messages
        if not self._has_template:
            raise UserError(
                f"{place}: the tokenizer has no chat template for messages. Set data.chat_template."
            )
        given = [as_parts(message, shows=shows) for message in messages] if self._placeholders else messages
        try:
            text = self._tokenizer.apply_chat_template(given, tokenize=False, **self._variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{place}: the chat template (data.chat_template) fails: {error}") from None
        return encodable(place, text), True, messages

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
        answer = next((value for key in keys if is_present(value := lookup(row, key))), None)
        if answer is None and self._needs_answer:
            raise missing(place, row, keys[-1], "data.answer_key")
        if not isinstance(extra := row.get("extra_info") or {}, dict):
            raise UserError(f"{place}: 'extra_info' must be an object, not {extra!r:.60}.")
        values = {name: _column(place, extra | row, name, source) for name in columns}
        images = images_of(place, row, source, None, sees=True)
        if self._placeholders and images:
            tokens = self._placeholders.expand(place, tokens, images)
        ids = np.array(tokens, np.int32)
        return Prompt(place, ids, data_source(row, source), answer, extra, values, messages, images)


def _column(place: str, row: dict[str, Any], name: str, source: str) -> Any:
    value: Any = row.get(name)
    if not is_present(value):
        raise UserError(
            f"{place}: algorithm.advantage or algorithm.loss takes {name!r}, "
            "which is neither one of the inputs that treadle offers nor a column of this row."
        )
    if source.lower().endswith((".csv", ".tsv")):  # all their cells are text
        with contextlib.suppress(ValueError):
            return float(value)
    return value
