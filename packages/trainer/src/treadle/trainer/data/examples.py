"""Checks rows that come with their responses, and turns them into examples: chats or pairs."""

import itertools
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.engines import models
from treadle.protocol import UserError
from treadle.rollout.rewards import conversation_tokens
from treadle.trainer.config import ChatOptions, ExampleConfig, PairOptions
from treadle.trainer.data.conversations import Conversations, Line
from treadle.trainer.data.inputs import Inputs, read_splits, read_tokenizer
from treadle.trainer.data.lengths import Draft
from treadle.trainer.data.pictures import Placeholders, Source, identity_of
from treadle.trainer.data.rows import (
    Message,
    Row,
    as_messages,
    data_source,
    encodable,
    images_of,
    is_present,
    lookup,
    missing,
    outline,
)
from treadle.trainer.data.wording import Wording

_ANSWER_KEYS = ("completion", "response", "answer")


@dataclass(frozen=True, slots=True)
class Example:
    place: str  # the file and row
    data_source: str
    lines: Sequence[Line]  # of a pair, the chosen one and then the rejected one
    images: tuple[Source, ...] = ()

    @property
    def identity(self) -> bytes:
        marked = [np.where(line.trained, ~line.tokens, line.tokens) for line in self.lines]
        return identity_of(np.concatenate(marked), self.images)


class _Turns(NamedTuple):
    given: list[Message]
    replies: list[list[Message]]  # one, or the two of a pair
    raw: bool  # all are plain text


def read_examples(config: ExampleConfig, say: Callable[[str], None]) -> Inputs:
    maker = ExampleMaker(config)
    order, stores, dropped = read_splits(config, {"train": maker, "val": maker}, say)
    return Inputs(maker.tokenizer, order, stores["val"], maker.longest or 0, dropped, maker.processor)


class ExampleMaker:
    noun = "examples"

    def __init__(self, config: ExampleConfig) -> None:
        options = self._options = config.data
        self.tokenizer = read_tokenizer(config)
        model = models.load_config(config.model, classifier=config.classifies)
        self.processor = None
        if models.takes_images(model) and not config.classifies:
            self.processor = models.ImageProcessor(config.model)
        self._placeholders = Placeholders(self.processor) if self.processor else None
        self.conversations = None if config.classifies else Conversations(config, self.tokenizer)
        context = models.context_length(model)
        if config.classifies:
            labels = models.load_config(models.with_score_head(config.model), classifier=True).num_labels
            if labels != 1:
                raise UserError(
                    f"model.path: {config.model.path} has {labels} labels, and a reward model has one. "
                    "Set model.overrides.num_labels=1 to give it a new head."
                )
            context = min(context or 2**31, self.tokenizer.model_max_length)
        if context and (options.max_tokens or 0) > context:
            raise UserError(f"data.max_tokens: this is over the model's context of {context:,}.")
        self.longest = options.max_tokens or context
        self.safe_size = min(filter(None, (self.longest, options.max_prompt_tokens)), default=None)
        self._wording = Wording(options)

    def draft(self, place: str, row: Row, source: object) -> Draft:
        images = images_of(place, row, source, row, sees=bool(self.processor))
        tools = _parsed(place, "tools", row.get("tools") or [])
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise UserError(f"{place}: 'tools' must be a list of schemas, not {tools!r:.80}.")
        # A table gives each object the fields of all the others, as nulls.
        tidy = (lambda value: value) if str(source).lower().endswith((".json", ".jsonl")) else _without_nulls
        reading = _Reading(place, row, images, tidy(tools), tidy)
        if isinstance(self._options, PairOptions):
            turns = self._pair(reading, self._options)
        else:
            assert isinstance(self._options, ChatOptions)
            turns = self._chat(reading, self._options)
        given, replies, raw = turns
        system = self._wording.with_system([*given, *replies[0]])[: -len(given) - len(replies[0])]
        turns = _Turns([*system, *given], replies, raw and not system)
        shape, texts = outline(place, [*turns.given, *(message for reply in replies for message in reply)])
        # Templates drop the thoughts of earlier turns, and the space around a reply.
        thinks = [at for at, text in enumerate(texts) if "</think>" in text]
        alike = len(replies) == 2 and texts and texts[-1].strip() == texts[-1 - len(replies[1])].strip()
        if shape is None or images or tools or alike or (thinks and thinks[0] < len(texts) - len(replies)):
            return Draft(None, [], (reading, turns, source))
        shape += f"{len(turns.given)} {len(replies[0])} {turns.raw} {thinks}"
        return Draft(shape, texts, (reading, turns, source))

    def make(self, drafts: Sequence[Draft]) -> list[Example]:
        return [self._example(*draft.value) for draft in drafts]

    def size(self, example: Example) -> int:
        """A pair's prompt counts once."""
        sizes = [len(line.tokens) for line in example.lines]
        if isinstance(self._options, PairOptions):
            return max(*sizes, sum(sizes) - int(example.lines[0].trained.argmax()))
        return max(sizes)

    def _example(self, reading: "_Reading", turns: _Turns, source: object) -> Example:
        place, row, images = reading.place, reading.row, reading.images
        sides = [self._lines(reading, turns.given, reply, raw=turns.raw) for reply in turns.replies]
        lines = [line for side in sides for line in side]
        if len(sides) == 2 and len(lines) > 2:
            raise UserError(
                f"{place}: the chat template rewrites earlier turns, so a pair may differ only in its last."
            )
        if isinstance(self._options, PairOptions) and np.array_equal(lines[0].tokens, lines[1].tokens):
            raise _same(place, self._options)
        if (shown := lines[-1].images) != len(images):
            raise UserError(
                f"{place}: the row has {len(images)} images, and shows {shown}. Write <image> once for each."
            )
        return Example(place, data_source(row, source), lines, images)

    def excess(self, example: Example) -> str | None:
        """The limit that it is over, in words."""
        limit, prompt = self._options.max_prompt_tokens, int(example.lines[0].trained.argmax())
        if limit and prompt > limit:
            return f"the prompt has {prompt:,} tokens, over data.max_prompt_tokens ({limit:,})"
        if self.longest and (size := max(len(line.tokens) for line in example.lines)) > self.longest:
            what = "data.max_tokens" if self._options.max_tokens else "the model's context"
            return f"the example has {size:,} tokens, over {what} ({self.longest:,})"
        return None

    def _chat(self, reading: "_Reading", options: ChatOptions) -> _Turns:
        row = reading.row
        if not options.answer_key and is_present(chat := lookup(row, options.messages_key)):
            chat = _parsed(reading.place, options.messages_key, chat)
            chat = self._wording.reworded(reading.place, row, reading.messages(options.messages_key, chat))
            return _Turns([], [chat], raw=False)
        if not is_present(prompt := self._wording.prompt(reading.place, row)):
            raise missing(reading.place, row, options.prompt_key, "data.prompt_key or data.messages_key")
        keys = (options.answer_key,) if options.answer_key else _ANSWER_KEYS
        key = next((key for key in keys if is_present(lookup(row, key))), keys[-1])
        answer = reading.response(key, "data.answer_key")
        given, reply = (
            reading.messages(options.prompt_key, prompt),
            reading.messages(key, answer, "assistant"),
        )
        return _Turns(given, [reply], raw=isinstance(prompt, str) and isinstance(answer, str))

    def _pair(self, reading: "_Reading", options: PairOptions) -> _Turns:
        place, keys = reading.place, (options.chosen_key, options.rejected_key)
        sides = [
            reading.response(key, f"data.{name}_key")
            for key, name in zip(keys, ("chosen", "rejected"), strict=True)
        ]
        if sides[0] == sides[1]:
            raise _same(place, options)
        texts = all(isinstance(side, str) for side in sides)
        prompt = self._wording.prompt(place, reading.row) if texts else None
        if texts and not is_present(prompt):  # each is a whole transcript
            common = sides[0][: _shared(*sides)]
            prompt = common[: max(common.rfind(" "), common.rfind("\n"), 0)]
            if not prompt.strip():
                raise missing(place, reading.row, options.prompt_key, "data.prompt_key")
            sides = [side[len(prompt) :] for side in sides]
        replies = [reading.messages(key, side, "assistant") for key, side in zip(keys, sides, strict=True)]
        if replies[0][0]["role"] != "assistant":  # each is a whole chat
            shared = _shared(replies[0][:-1], replies[1][:-1])
            given, replies = replies[0][:shared], [reply[shared:] for reply in replies]
            if not given or {reply[0]["role"] for reply in replies} != {"assistant"}:
                raise UserError(
                    f"{place}: {keys[0]!r} and {keys[1]!r} must be the same up to a turn of the assistant."
                )
            given = self._wording.reworded(place, reading.row, given)
        elif (prompt := prompt or self._wording.prompt(place, reading.row)) is None:
            raise missing(place, reading.row, options.prompt_key, "data.prompt_key")
        else:
            given = reading.messages(options.prompt_key, prompt)
        return _Turns(given, replies, raw=texts and isinstance(prompt, str))

    def _lines(
        self, reading: "_Reading", given: list[Message], reply: list[Message], *, raw: bool
    ) -> list[Line]:
        """Only the assistant's turns in `reply` are trained."""
        place, messages = reading.place, [*given, *reply]
        trained = [
            at
            for at, message in enumerate(messages)
            if at >= len(given) and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not trained:
            roles = ", ".join(dict.fromkeys(str(message["role"]) for message in reply))
            raise UserError(f"{place}: there is no assistant turn to train on. The roles are {roles}.")
        if not self.conversations:
            return [self._classified(place, given, messages)]

        def expand(tokens: list[int], count: int) -> list[int]:
            assert self._placeholders
            return self._placeholders.expand(place, tokens, reading.images[:count])

        return self.conversations.lines(
            place, messages, trained, tools=reading.tools, expand=expand if reading.images else None, raw=raw
        )

    def _classified(self, place: str, given: list[Message], messages: list[Message]) -> Line:
        """As the reward `classifier` will show it to the model."""
        try:
            tokens, prompt = (conversation_tokens(self.tokenizer, part) for part in (messages, given))
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        shared = _shared(tokens[:-1], prompt)
        return Line(np.array(tokens, np.int32), np.arange(len(tokens)) >= max(shared, 1))


@dataclass(frozen=True)
class _Reading:
    """A row, and what all its messages share."""

    place: str
    row: Row
    images: tuple[Source, ...]
    tools: list[Message]
    tidy: Callable[[Any], Any]

    def response(self, key: str, option: str) -> Any:
        if not is_present(value := lookup(self.row, key)):
            raise missing(self.place, self.row, key, option)
        return str(value) if isinstance(value, int | float) else value

    def messages(self, key: str, value: Any, role: str = "user") -> list[Message]:
        """Templates take a call's arguments as an object, and OpenAI's logs have them as text."""
        messages = as_messages(self.place, key, value, role=role, shows=bool(self.images))
        for message in messages:
            encodable(self.place, str(message.setdefault("content", "")))
            calls = self.tidy(_parsed(self.place, "tool_calls", message.pop("tool_calls", None) or []))
            if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
                raise UserError(f"{self.place}: 'tool_calls' must be a list of calls, not {calls!r:.80}.")
            for call in calls:
                function = dict(call.get("function", call))
                function["arguments"] = _parsed(self.place, "arguments", function.get("arguments") or {})
                message.setdefault("tool_calls", []).append(
                    {"type": "function", **call, "function": function}
                )
        return messages


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start."""
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _same(place: str, options: PairOptions) -> UserError:
    return UserError(
        f"{place}: {options.chosen_key!r} and {options.rejected_key!r} are the same, so the pair prefers "
        "nothing. Remove it."
    )


def _parsed(place: str, key: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: {key!r} is text, and not valid JSON. {error}.") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
