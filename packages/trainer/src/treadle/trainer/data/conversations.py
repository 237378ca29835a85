"""Turns a chat into rows of tokens, in which each trained turn follows what it would at inference."""

import contextlib
import functools
import json
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import transformers

from treadle.engines import models
from treadle.protocol import UserError
from treadle.trainer.config import RunConfig
from treadle.trainer.data.pictures import as_parts
from treadle.trainer.data.rows import Message, encodable

_QUESTION = {"role": "user", "content": "?"}
_MARK = "TreadleReply"
_STAND_IN = {"role": "assistant", "content": _MARK}


class Line(NamedTuple):
    """One row of a batch."""

    tokens: np.ndarray
    trained: np.ndarray
    images: int = 0  # it shows this many of the chat's, from the first


class Conversations:
    """The template need not mark the assistant's turns: a turn is what it adds to the generation prompt."""

    def __init__(self, config: RunConfig, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._variables = config.data.chat_template_kwargs
        self._raw = config.data.raw_text or not tokenizer.chat_template
        declared = types.SimpleNamespace(config=models.load_config(config.model))
        with contextlib.suppress(OSError):  # not every model has one
            declared.generation_config = transformers.GenerationConfig.from_pretrained(config.model.path)
        self._stops = models.stop_ids(declared, tokenizer)
        self._sees = models.takes_images(declared.config)
        self._placeholder = declared.config.image_token_id if self._sees else None
        self._special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._is_space = functools.cache(lambda id: not tokenizer.decode([id]).strip())

    def lines(
        self,
        place: str,
        messages: Sequence[Message],
        trained: Sequence[int],
        *,
        tools: Sequence[Message] = (),
        expand: Callable[[list[int], int], list[int]] | None = None,
        raw: bool = False,
    ) -> list[Line]:
        """Turns share a line unless the template rewrites an earlier one, as by dropping its reasoning.

        Args:
            trained: the numbers of the messages to train on.
            expand: gives the images of a prompt their tokens, given how many it shows.
            raw: whether a prompt and its answer are plain text, which may do without the template.
        """
        lines: list[tuple[list[int], list[bool], int]] = []
        if 0 in trained:
            raise UserError(f"{place}: nothing comes before the assistant's first turn.")
        for index in trained:
            if raw and self._raw:
                prompt, reply = self._plain(messages[0]["content"], messages[1]["content"])
            else:
                prompt, reply = self._turn(place, messages[: index + 1], tools, shows=bool(expand))
            images = prompt.count(self._placeholder) if expand and self._placeholder is not None else 0
            prompt = expand(prompt, images) if expand else prompt
            mask = lines.pop()[1] if lines and prompt[: len(lines[-1][0])] == lines[-1][0] else []
            mask += [False] * (len(prompt) - len(mask)) + [True] * len(reply)
            lines.append((prompt + reply, mask, images))
        return [Line(np.array(tokens, np.int32), np.array(mask), images) for tokens, mask, images in lines]

    def declare_end(self, model: Path) -> None:
        """A base model that has learnt a chat template must also stop where the template ends a turn."""
        file = model / "generation_config.json"
        if self._raw or not file.exists():
            return
        _, reply = self._turn("data", [_QUESTION, _STAND_IN], ())
        settings = json.loads(file.read_text())
        known = settings.get("eos_token_id")
        if reply[-1] not in (known := [known] if isinstance(known, int) else known or []):
            file.write_text(json.dumps(settings | {"eos_token_id": [*known, reply[-1]]}, indent=2) + "\n")

    def _plain(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        tokens, reply = self._encode(prompt, answer)
        start = self._tokenizer.encode(prompt, verbose=False)  # with a BOS, if the tokenizer adds one
        added = next((at for at in range(len(start)) if start[at : at + len(tokens)] == tokens), 0)
        return start[:added] + tokens, self._ended(reply)

    def _turn(
        self, place: str, messages: Sequence[Message], tools: Sequence[Message], *, shows: bool = False
    ) -> tuple[list[int], list[int]]:
        """The tokens that the model is given before the last message, and those that it is to write."""
        *history, message = messages
        render = functools.partial(self._render, place, tools=tools, shows=shows)
        prompt, whole = render(history, prompting=True), render(messages)
        if any(str(tool.get("function", tool).get("name")) not in prompt for tool in tools):
            raise _left_out(place, "tools")
        content, calls = message.get("content") or "", message.get("tool_calls") or ()
        reply = whole[len(prompt) :] if whole.startswith(prompt) else ""
        if not reply:  # the template lays out the history anew once a reply follows it
            start = render([*history, _STAND_IN]).rpartition(_MARK)[0].rstrip()
            if whole.startswith(start) and self._tokens(start)[-1:] == self._tokens(prompt)[-1:]:
                reply = whole[len(start) :]
        thought = message.get("reasoning_content") or message.get("thinking") or ""
        # Templates lay out the space around a thought in their own way.
        pieces = [thought, *content.replace("<think>", "</think>").split("</think>")]
        if not reply or not all(piece.strip() in reply for piece in pieces):
            if calls or (thought and not prompt.rstrip().endswith("<think>")):
                raise _left_out(place, "the assistant's reasoning" if thought else "the assistant's turn")
            _, marked, end = render([*history, _STAND_IN]).rpartition(_MARK)
            if not marked:
                raise _left_out(place, "the assistant's turn")
            reply = _spelled(prompt, thought, content) + end
        if any(str(call.get("function", call).get("name")) not in reply for call in calls):
            raise _left_out(place, "tool calls")
        tokens, written = self._encode(prompt, reply)
        return tokens, self._ended(written)

    def _render(
        self,
        place: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[Message],
        shows: bool,
        prompting: bool = False,
    ) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{place}: the tokenizer has no chat template for messages. Set data.chat_template."
            )
        if self._sees:
            messages = [as_parts(each, shows=shows and each["role"] != "assistant") for each in messages]
        variables = {**self._variables, "add_generation_prompt": prompting}
        variables |= {"tools": list(tools)} if tools else {}
        try:
            text = self._tokenizer.apply_chat_template(list(messages), tokenize=False, **variables)
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise UserError(f"{place}: the chat template (data.chat_template) fails: {error}") from None
        return encodable(place, text)

    def _encode(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """The reply's tokens are those that it has in context, unless one of them would span the two."""
        tokens, whole = self._tokens(prompt), self._tokens(prompt + reply)
        return tokens, whole[len(tokens) :] if whole[: len(tokens)] == tokens else self._tokens(reply)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ended(self, reply: list[int]) -> list[int]:
        """Up to the token at which generation stops. What follows is the template's."""
        start = len(reply)
        while start and (reply[start - 1] in self._special or self._is_space(reply[start - 1])):
            start -= 1
        marks = [at for at in range(start, len(reply)) if reply[at] in self._special]
        if ends := [at for at in marks if reply[at] in self._stops] or marks[-1:]:
            return reply[: ends[0] + 1]
        end = self._tokenizer.eos_token_id if self._tokenizer.eos_token else min(self._stops, default=None)
        return reply if end is None else [*reply, end]


def _spelled(prompt: str, thought: str, content: str) -> str:
    """A reply that the template would not show as it is written. The prompt may have opened its thought."""
    if not prompt.rstrip().endswith("<think>"):
        return content
    if "</think>" in content:
        return content.lstrip().removeprefix("<think>").lstrip("\n")
    return f"{thought.strip()}\n</think>\n\n{content}"


def _left_out(place: str, what: str) -> UserError:
    return UserError(
        f"{place}: the chat template leaves out {what}. Set data.chat_template to one that does not."
    )
