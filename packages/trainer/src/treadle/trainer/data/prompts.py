"""Checks rows and turns them into tokenised prompts."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.engines.models import ImageProcessor
from treadle.protocol import UserError
from treadle.trainer.config import DataOptions
from treadle.trainer.data.files import Cells
from treadle.trainer.data.lengths import Draft
from treadle.trainer.data.pictures import Placeholders, Source, as_parts, identity_of
from treadle.trainer.data.rows import (
    Message,
    Row,
    as_messages,
    data_source,
    images_of,
    is_present,
    lookup,
    missing,
    no_template,
    outline,
    templated,
)
from treadle.trainer.data.wording import Wording

_ANSWER_KEYS = ("reward_model.ground_truth", "answer")
_MEANT = ("data_source", "extra_info", "reward_model", "videos")


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str  # the file and row
    tokens: np.ndarray
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]  # the row's own, over the columns that have no other meaning
    columns: dict[str, Any]  # those that the algorithm reads
    messages: Sequence[Message] = ()  # text is one message of the user
    images: tuple[Source, ...] = ()
    row: Row = field(default_factory=dict)  # all columns but the images, for the reward
    is_text: bool = False  # and not messages, after data.prompt_template and data.system_prompt

    @property
    def identity(self) -> bytes:
        return identity_of(self.tokens, self.images)


class Kind(NamedTuple):
    """Rows that are alike in all that a reward needs."""

    place: str  # of the first
    data_source: str
    has_answer: bool
    columns: tuple[str, ...]


class _Checked(NamedTuple):
    place: str
    row: Row
    source: object
    messages: list[Message]
    is_text: bool
    images: tuple[Source, ...]
    answer: Any
    columns: dict[str, Any]


class PromptMaker:
    """Makes the prompts of `data.train` or `data.val`.

    Args:
        context: the most tokens that the model takes, if there is a limit.
        max_tokens: of a response. An agent has none: its episode ends when the context is full.
        cache: the tokens that the sampler's cache holds, if the user has set them.
        columns: those that the algorithm reads.
        needs_answer: whether the reward cannot do without `ground_truth`.
        tools: the schemas that the chat template shows.
        processor: that of a model which takes images.
    """

    noun = "prompts"

    def __init__(
        self,
        options: DataOptions,
        tokenizer: Any,
        context: int | None,
        max_tokens: int | None,
        *,
        cache: int | None = None,
        columns: Sequence[str] = (),
        needs_answer: bool,
        tools: Sequence[dict[str, Any]] = (),
        processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._placeholders = Placeholders(processor) if processor else None
        self._options, self._columns = options, columns
        self._wording = Wording(options)
        self._variables = {"add_generation_prompt": True, **options.chat_template_kwargs}
        self._variables |= {"tools": list(tools)} if tools else {}
        self._needs_answer = needs_answer
        self._has_template = bool(tokenizer.chat_template)
        self._limit, self._why = _limit(options.max_prompt_tokens, context, max_tokens)
        limits = (self._limit, cache and cache - (max_tokens or 1))
        self.safe_size = min((limit for limit in limits if limit is not None), default=None)
        self._kinds: dict[tuple[object, str, bool, tuple[str, ...]], Kind] = {}

    def kinds(self) -> Iterator[Kind]:
        """Those of all rows so far. A column that only other sources have counts as there, and null."""
        names: dict[object, dict[str, None]] = defaultdict(dict)
        for source, *_, columns in self._kinds:
            names[source] |= dict.fromkeys(columns)
        for (source, *_), kind in self._kinds.items():
            others = dict.fromkeys(
                name for each in names.values() for name in each if name not in names[source]
            )
            yield kind._replace(columns=(*kind.columns, *others))

    def draft(self, place: str, row: Row, source: object) -> Draft:
        key = self._options.prompt_key
        if (value := self._wording.prompt(place, row)) is None:
            raise missing(place, row, key, "data.prompt_key")
        images = images_of(place, row, source, value, sees=bool(self._placeholders))
        messages = self._wording.with_system(as_messages(place, key, value, shows=bool(images)))
        is_text = isinstance(value, str) and len(messages) == 1
        if not is_text and not self._has_template:
            raise no_template(place)
        answer = answer_in(place, row, self._options.answer_key, needed=self._needs_answer)
        extra = _own_extra_info(place, row)
        columns = {name: _column(place, row if name in row else extra, name) for name in self._columns}
        kind = (source, str(row.get("data_source")), answer is not None, tuple(row))
        if kind not in self._kinds:
            names = tuple(str(name) for name in row if name != "images")
            self._kinds[kind] = Kind(place, data_source(row, source), answer is not None, names)
        shape, texts = (None, []) if images else outline(place, messages)
        checked = _Checked(place, row, source, messages, is_text, images, answer, columns)
        return Draft(shape and shape + "raw" * self._is_raw(checked), texts, checked)

    def make(self, drafts: Sequence[Draft]) -> list[Prompt]:
        rows: list[_Checked] = [draft.value for draft in drafts]
        tokens: dict[int, list[int]] = {}
        for raw in (False, True):  # a chat template writes its own special tokens
            if texts := {at: self._render(row) for at, row in enumerate(rows) if self._is_raw(row) == raw}:
                encoded = self.tokenizer(list(texts.values()), add_special_tokens=raw, verbose=False)
                tokens.update(zip(texts, encoded["input_ids"], strict=True))
        return [self._prompt(row, tokens[at]) for at, row in enumerate(rows)]

    def size(self, prompt: Prompt) -> int:
        return len(prompt.tokens)

    def excess(self, prompt: Prompt) -> str | None:
        if self._limit is None or len(prompt.tokens) <= self._limit:
            return None
        return f"the prompt has {len(prompt.tokens):,} tokens, over {self._why}"

    def _is_raw(self, row: _Checked) -> bool:
        return row.is_text and (self._options.raw_text or not self._has_template)

    def _render(self, row: _Checked) -> str:
        if self._is_raw(row):
            return row.messages[0]["content"]
        messages = row.messages
        if self._placeholders:
            messages = [as_parts(message, shows=bool(row.images)) for message in messages]
        return templated(row.place, self.tokenizer, messages, self._variables)

    def _prompt(self, checked: _Checked, tokens: list[int]) -> Prompt:
        place, row, source, messages, is_text, images, answer, columns = checked
        if not tokens:
            raise UserError(f"{place}: the prompt has no tokens.")
        if self._placeholders and images:
            tokens = self._placeholders.expand(place, tokens, images)
        given = {name: value for name, value in row.items() if isinstance(name, str) and name != "images"}
        extra = extra_info_in(place, given, self._options.prompt_key, self._options.answer_key)
        ids = np.array(tokens, np.int32)
        return Prompt(
            place, ids, data_source(row, source), answer, extra, columns, messages, images, given, is_text
        )


def answer_in(place: str, row: Row, answer_key: str | None, *, needed: bool = False) -> Any:
    for key in (answer_key,) if answer_key else _ANSWER_KEYS:
        if (answer := lookup(row, key)) is not None:
            return answer
    if needed or answer_key is not None:
        raise missing(place, row, key, "data.answer_key")
    return None


def extra_info_in(place: str, row: Row, prompt_key: str, answer_key: str | None) -> dict[str, Any]:
    """The row's own, over the columns that have no other meaning."""
    meant = {*_MEANT, prompt_key, *((answer_key,) if answer_key else _ANSWER_KEYS)}
    others = {name: value for name, value in row.items() if name not in meant and is_present(value)}
    return others | _own_extra_info(place, row)


def _own_extra_info(place: str, row: Row) -> dict[str, Any]:
    if not isinstance(extra := row.get("extra_info") or {}, dict):
        raise UserError(f"{place}: 'extra_info' must be an object, not {extra!r:.60}.")
    return extra


def _limit(asked: int | None, context: int | None, max_tokens: int | None) -> tuple[int | None, str]:
    """The most tokens in a prompt, and why."""
    if context is None or (asked is not None and asked + (max_tokens or 1) <= context):
        return asked, f"data.max_prompt_tokens ({asked or 0:,})"
    if max_tokens is None:
        return context - 1, f"what leaves room for a reply in agent.context_tokens ({context:,})"
    if max_tokens >= context:
        raise UserError(
            f"rollout.max_tokens or validation.max_tokens: {max_tokens:,} leaves no room for a prompt "
            f"in the model's context of {context:,} tokens. Lower it."
        )
    return context - max_tokens, (
        f"the {context - max_tokens:,} that data.max_prompt_tokens can be "
        f"(the model's context of {context:,}, less max_tokens of {max_tokens:,})"
    )


def _column(place: str, row: Row, name: str) -> Any:
    if (value := lookup(row, name)) is None:
        raise UserError(
            f"{place}: algorithm.advantage or algorithm.loss takes {name!r}, "
            "which is neither one of the inputs that treadle offers nor a column of this row."
        )
    if isinstance(row, Cells):
        with contextlib.suppress(ValueError):
            return float(value)
    return value
