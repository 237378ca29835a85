"""Turns a chat into rows of tokens, in which each trained turn follows what it would at inference."""

import contextlib
import functools
import json
import re
import types
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.engines import models
from treadle.protocol import UserError
from treadle.trainer.config import RunConfig
from treadle.trainer.data.pictures import as_parts
from treadle.trainer.data.prompts import Prompt
from treadle.trainer.data.rows import Message, encodable, templated

_QUESTION = {"role": "user", "content": "?"}
_MARK = "TreadleReply"
_STAND_IN = {"role": "assistant", "content": _MARK}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one or another
_THOUGHT = re.compile(r"\s*(?:<think>)?((?:(?!<think>).)*?)</think>\n*(.*)", re.DOTALL)
_REASONING = "the assistant's reasoning"
_SWITCH_ON = "Switch thinking on in data.chat_template_kwargs, as with enable_thinking: true, or set"
_IN_TEXT = "Write it in the text between <think> and </think>, or set"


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
        self._generation = models.generation_config(config.model)
        declared = types.SimpleNamespace(
            config=models.load_config(config.model), generation_config=self._generation
        )
        self._stops = models.stop_ids(declared, tokenizer)
        self._sees = models.takes_images(declared.config)
        self._placeholder = declared.config.image_token_id if self._sees else None
        special = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = {*special, *self._stops}
        # The `tokenizers` library first cuts a text at these, so nothing after one changes what is before it.
        self._breaks = {
            id: token.content
            for id, token in special.items()
            if tokenizer.is_fast and not (token.normalized or token.single_word)
        }
        self._last_prompt: tuple[str, list[int]] = "", []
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
        if not (raw := raw and self._raw):
            messages = [self._as_read(each) if each["role"] == "assistant" else each for each in messages]
        for index in trained:
            if raw:
                prompt, reply = self._plain(messages[0]["content"], messages[1]["content"])
            else:
                prompt, reply = self._turn(place, messages[: index + 1], tools, shows=bool(expand))
            images = prompt.count(self._placeholder) if expand and self._placeholder is not None else 0
            prompt = expand(prompt, images) if expand else prompt
            mask = lines.pop()[1] if lines and prompt[: len(lines[-1][0])] == lines[-1][0] else []
            mask += [False] * (len(prompt) - len(mask)) + [True] * len(reply)
            lines.append((prompt + reply, mask, images))
        return [Line(np.array(tokens, np.int32), np.array(mask), images) for tokens, mask, images in lines]

    def answer(self, prompt: Prompt) -> list[int]:
        """The tokens of the data's answer, as the model would write it."""
        if not isinstance(answer := prompt.ground_truth, str | int | float) or not str(answer).strip():
            raise UserError(
                f"{prompt.place}: the answer (data.answer_key) must be the text of a response, "
                f"not {answer!r:.60}."
            )
        chat = [*prompt.messages, {"role": "assistant", "content": encodable(prompt.place, str(answer))}]
        (line,) = self.lines(prompt.place, chat, [len(chat) - 1], raw=prompt.is_text)
        return line.tokens[line.trained].tolist()

    def declare_end(self, model: Path) -> None:
        """A base model that has learnt a chat template must also stop where the template ends a turn."""
        if self._raw or not self._closing:
            return
        file, end = model / "generation_config.json", self._ended(self._closing, "user")[-1]
        # An adapter has no such file, and gets one only if its base's will not do.
        settings = json.loads(file.read_text() if file.exists() else self._generation.to_json_string())
        known = settings.get("eos_token_id")
        if end not in (known := [known] if isinstance(known, int) else known or []):
            file.write_text(json.dumps(settings | {"eos_token_id": [*known, end]}, indent=2) + "\n")

    def _as_read(self, message: Message) -> Message:
        """With its reasoning where the template looks for it: in a field, or between tags in the text."""
        thought, content = _thought(message), message.get("content") or ""
        if self._reads_thoughts and not thought and (found := _THOUGHT.fullmatch(content)):
            thought, message = found[1].strip(), {**message, "content": found[2]}
        elif thought and not self._reads_thoughts and "</think>" in str(self._tokenizer.chat_template):
            inline = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
            return _without_thought(message) | {"content": inline}
        return {**message, **dict.fromkeys(_THOUGHT_KEYS, thought)} if thought else message

    @functools.cached_property
    def _reads_thoughts(self) -> bool:
        return _MARK in self._shown({**_STAND_IN, "content": ".", **dict.fromkeys(_THOUGHT_KEYS, _MARK)})

    @functools.cached_property
    def _closing(self) -> list[int]:
        """What the template puts after the text of a last turn, with that text's last token."""
        _, mark, end = self._shown(_STAND_IN).rpartition(_MARK)
        return self._tokens(mark + end)[-1 - len(self._tokens(end)) :] if mark else []

    def _shown(self, *messages: Message) -> str:
        """A question and these messages, or nothing if the template refuses such a chat."""
        with contextlib.suppress(UserError):
            return self._render("", [_QUESTION, *messages], tools=(), shows=False)
        return ""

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
        thought, opened = _thought(message), prompt.rstrip().endswith("<think>")
        inline = _THOUGHT.fullmatch(content)
        if (thought or (inline and inline[1].strip())) and prompt.rstrip().endswith("</think>"):
            raise _left_out(place, _REASONING, _SWITCH_ON)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else ""
        if not reply and (bare := list(map(_without_thought, history))) != history:
            # Some templates keep an earlier thought until a reply follows it.
            start, longer = render(bare, prompting=True), render([*bare, message])
            reply = longer[len(start) :] if longer.startswith(start) else ""
        if not reply:  # the template lays out the history anew once a reply follows it
            start = render([*history, _STAND_IN]).rpartition(_MARK)[0].rstrip()
            rest = whole[len(start) :] if start and whole.startswith(start) else ""
            if opened and start.endswith("</think>"):
                reply = rest and f"</think>{rest}"
            elif self._tokens(start)[-1:] == self._tokens(prompt)[-1:]:
                reply = rest
            elif calls and not thought and not opened and prompt.startswith(start):
                reply = rest.lstrip()  # only the prompt has an empty thought
        # Templates lay out the space around a thought in their own way.
        pieces = [thought, *content.replace("<think>", "</think>").split("</think>")]
        if not reply or not all(piece.strip() in reply for piece in pieces):
            if thought and not opened:
                raise _left_out(place, _REASONING, _SWITCH_ON if self._reads_thoughts else _IN_TEXT)
            _, marked, end = render([*history, _STAND_IN]).rpartition(_MARK)
            if calls or not marked:
                raise _left_out(place, "the assistant's turn")
            reply = _spelled(prompt, thought, content) + end
        names = Counter(str(call.get("function", call).get("name")) for call in calls)
        if any(reply.count(name) < count for name, count in names.items()):
            raise _left_out(place, "tool calls")
        tokens, written = self._encode(prompt, reply)
        return tokens, self._ended(written, "tool" if calls else "user")

    def _render(
        self,
        place: str,
        messages: Sequence[Message],
        *,
        tools: Sequence[Message],
        shows: bool,
        prompting: bool = False,
    ) -> str:
        if self._sees:
            messages = [as_parts(each, shows=shows and each["role"] != "assistant") for each in messages]
        variables = {**self._variables, "add_generation_prompt": prompting}
        variables |= {"tools": list(tools)} if tools else {}
        return templated(place, self._tokenizer, messages, variables)

    def _encode(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """The reply's tokens are those that it has in context, unless one of them would span the two."""
        tokens = self._tokens_after(*self._last_prompt, prompt)
        self._last_prompt = prompt, tokens
        whole = self._tokens_after(prompt, tokens, prompt + reply)
        return tokens, whole[len(tokens) :] if whole[: len(tokens)] == tokens else self._tokens(reply)

    def _tokens_after(self, known: str, tokens: list[int], text: str) -> list[int]:
        """Those of `text`. If it has all of `known` up to its last break, those `tokens` are used again."""
        at = next((at for at in reversed(range(len(tokens))) if tokens[at] in self._breaks), None)
        if at is not None and known.count(mark := self._breaks[tokens[at]]) == tokens.count(tokens[at]):
            start = known.rindex(mark)
            if text.startswith(known[:start] + mark):
                return tokens[:at] + self._tokens(text[start:])
        return self._tokens(text)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ended(self, reply: list[int], speaker: str | None = None) -> list[int]:
        """Up to the token at which generation stops. What follows is the template's.

        Args:
            speaker: the role that comes next, if the template wrote the reply.
        """
        closing = self._closing[1:] if speaker else []
        stop = next((at for at, token in enumerate(closing) if token in self._stops), len(closing))
        if (beyond := len(closing) - stop - 1) > 0 and reply[-beyond - 1 :] == closing[stop:]:
            reply = reply[:-beyond]  # some templates open the next turn unasked
        start = len(reply)
        while start and (reply[start - 1] in self._special or self._is_space(reply[start - 1])):
            start -= 1
        marks = [at for at in range(start, len(reply)) if reply[at] in self._special]
        if ends := [at for at in marks if reply[at] in self._stops] or marks[-1:]:
            return reply[: ends[0] + 1]
        if speaker:  # GLM ends a turn by naming who speaks next
            after = self._shown(_STAND_IN, {"role": speaker, "content": "?"}).rpartition(_MARK)[2]
            if self._stops.intersection(first := self._tokens(after)[:1]):
                return reply + first
        end = self._tokenizer.eos_token_id if self._tokenizer.eos_token else min(self._stops, default=None)
        return reply if end is None else [*reply, end]


def _thought(message: Message) -> str:
    return next((text for key in _THOUGHT_KEYS if isinstance(text := message.get(key), str) and text), "")


def _without_thought(message: Message) -> Message:
    """To gpt-oss, the text before a call is a thought too."""
    plain = {key: value for key, value in message.items() if key not in _THOUGHT_KEYS}
    return plain | {"content": ""} if message.get("tool_calls") else plain


def _spelled(prompt: str, thought: str, content: str) -> str:
    """A reply that the template would not show as it is written. The prompt may have opened its thought."""
    if not prompt.rstrip().endswith("<think>"):
        return content
    if "</think>" in content:
        return content.lstrip().removeprefix("<think>").lstrip("\n")
    return f"{thought.strip()}\n</think>\n\n{content}"


def _left_out(place: str, what: str, advice: str = "Set") -> UserError:
    return UserError(
        f"{place}: the chat template leaves out {what}. {advice} data.chat_template to one that does not."
    )
