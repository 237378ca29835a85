"""Between messages and token ids, by a tokenizer's chat template."""

import functools
import os
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from treadle.protocol import UserError
from treadle.rollout.agents import formats
from treadle.rollout.agents.formats import Message

_MARK = uuid.uuid4().hex  # shows where a stand-in's reply ends
_CUT = "\U0010fffd"  # a private character, at which text is tokenised in two pieces
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_PROBE = {"type": "function", "function": {"name": "a_probe", "description": "x", "parameters": _PARAMETERS}}


class Chat:
    """What a model has written is never tokenised again. A special token in a message stays text.

    Args:
        variables: for the template, such as `enable_thinking`.
    """

    def __init__(
        self, tokenizer: Any, call_format: str = "auto", variables: Mapping[str, Any] | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError("agent: the tokenizer has no chat template. Set data.chat_template.")
        self.tokenizer = tokenizer
        self._variables = dict(variables or {})
        special = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = _any_of(special.values())
        self._end_ids = {id for id, text in special.items() if text not in formats.INNER_MARKS}
        self._end = _any_of(special[id] for id in self._end_ids)
        self.call_format = self._probe() if call_format == "auto" else call_format

    def check_tools(self) -> None:
        """Raises `UserError` unless the model would see its tools, and we could read its calls."""
        if not self._shows_tools:
            raise UserError(
                "The chat template leaves out tools. Set data.chat_template to one that shows them."
            )
        if not self.call_format:
            raise UserError(
                "agent.call_format: no known format reads the calls that the chat template writes."
            )

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[int]:
        return self._encode(self._render([self._as_text(message) for message in messages], tools))

    def extends(self, tokens: Sequence[int], earlier: Sequence[int]) -> bool:
        """Whether the text of `tokens` starts with that of `earlier`, however each is divided."""
        return self.tokenizer.decode(tokens).startswith(self.tokenizer.decode(earlier))

    def continuation(
        self, reply: Message, last_token: int, messages: Sequence[Message], tools: Sequence[Message]
    ) -> list[int]:
        """What comes between the model's `reply` and its next one.

        The template sees a stand-in for the history, so this costs the same at any turn, and works with
        templates that change earlier turns.
        """
        calls = reply.get("tool_calls", ())
        conversation = [_QUESTION, _stand_in(calls), *map(self._as_text, messages)]
        _, marked, rest = self._render(conversation, tools if calls else ()).partition(_MARK)
        if not marked:
            raise UserError("The chat template leaves out the model's turns. Set data.chat_template.")
        end = self._end.search(rest)
        if not end or (not calls and rest[: end.start()].strip()):
            return self._encode(rest)
        # A reply that was cut short lacks the token that ends a turn.
        return self._encode(rest[end.start() :])[last_token in self._end_ids :]

    def read(
        self, before: Sequence[int], tokens: Sequence[int], tools: Sequence[Message], stop: Sequence[str] = ()
    ) -> Message:
        """The message that `tokens` spell after the prompt `before`, up to the first string of `stop`."""
        text = self.tokenizer.decode(tokens[:-1] if tokens and tokens[-1] in self._end_ids else tokens)
        for string in stop:
            text = text.partition(string)[0]
        if self.tokenizer.decode(before[-8:]).rstrip().endswith("<think>"):
            text = f"<think>{text}"
        return formats.parse(text, self.call_format, tools)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return "a_probe" in self._render([_QUESTION], [_PROBE])

    def _probe(self) -> str | None:
        """The first format that reads back a call which the template writes."""
        reply = _stand_in([{"id": "123456789", "function": _PROBE["function"]}])
        try:
            prompt = self._render([_QUESTION], [_PROBE])
            whole = self._render([_QUESTION, reply], [_PROBE], prompting=False)
        except UserError:
            return None
        end = self._end.search(whole, whole.find(_MARK))
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        text = whole[len(shared) : end.start() if end else None]
        for name in formats.FORMATS:
            calls = formats.parse(text, name, [_PROBE]).get("tool_calls", ())
            if [call["function"] for call in calls] == [reply["tool_calls"][0]["function"]]:
                return name
        return None

    def _render(self, messages: list[Message], tools: Sequence[Message], *, prompting: bool = True) -> str:
        variables = self._variables | {"add_generation_prompt": prompting}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The chat template (data.chat_template) fails: {error}") from None

    def _as_text(self, message: Message) -> Message:
        text = (message.get("content") or "").replace(_CUT, "\N{REPLACEMENT CHARACTER}")
        shown = message | {
            "content": self._special.sub(lambda found: found[0][0] + _CUT + found[0][1:], text)
        }
        return shown | ({"thinking": message["reasoning_content"]} if "reasoning_content" in message else {})

    def _encode(self, text: str) -> list[int]:
        pieces = text.encode(errors="replace").decode().split(_CUT)  # JSON can spell half a surrogate pair
        options = {"add_special_tokens": False, "verbose": False}
        return [token for piece in pieces for token in self.tokenizer.encode(piece, **options)]


def _stand_in(calls: Sequence[Message]) -> Message:
    """A reply with the same calls by name and id, or none, which ends with `_MARK`."""
    if not calls:
        return {"role": "assistant", "content": _MARK}
    functions = [{"name": call["function"]["name"], "arguments": {}} for call in calls]
    functions[-1]["arguments"] = {"x": _MARK}
    pairs = zip(calls, functions, strict=True)
    made = [{"id": call["id"], "type": "function", "function": function} for call, function in pairs]
    return {"role": "assistant", "content": "", "tool_calls": made}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
