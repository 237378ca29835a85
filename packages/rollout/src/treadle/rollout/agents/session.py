"""The model's side of one episode: its conversations, as rows of tokens, and its limits."""

import itertools
import random
import re
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle.protocol import Completion, Request, Sampling
from treadle.rollout.agents.chat import Chat, Message
from treadle.rollout.agents.options import AgentOptions
from treadle.rollout.episode import Transcript
from treadle.rollout.sampler import Sampler


class LimitReached(Exception):
    """The model may not reply. `Session.stop_reason` says why."""


@dataclass
class Conversation:
    tools: Sequence[Message] = ()
    messages: list[Message] = field(default_factory=list)  # the last is the model's
    row: Transcript = field(default_factory=Transcript)


class Session:
    """A row grows only when the model replies, so each one ends with sampled tokens."""

    def __init__(
        self, sampler: Sampler, chat: Chat, options: AgentOptions, sampling: Sampling, seed: int
    ) -> None:
        self.rows: list[Transcript] = []
        self.turns = self.tool_calls = self.tool_errors = 0
        self.stop_reason = "stop"
        self.refused = False  # whether a limit has kept the model from replying, since its latest reply
        self.messages: list[Message] = []  # of the conversation with the latest reply
        self.reply_tokens: list[int] = []
        self.error: Exception | None = None  # one of ours, which an agent may have swallowed
        self.bad_request: str | None = None  # why the agent's last one was refused
        self.chat = chat
        self._sampler, self._options, self._sampling = sampler, options, sampling
        self._left = sampling.max_tokens
        self._seeds = random.Random(seed)
        self._call_ids = (f"call{number:05}" for number in itertools.count())  # Mistral wants nine characters
        self._affinity = uuid.uuid4().hex

    def check_limits(self) -> None:
        self._check_tokens()
        if self.turns >= self._options.max_turns:
            raise self._limit("turns", f"The episode has used its {self.turns} turns.")

    async def reply(
        self,
        conversation: Conversation,
        messages: Sequence[Message],
        *,
        prompt: Sequence[int] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Message:
        """Adds `messages` and the model's reply to `conversation`. `prompt` is their tokens, if known."""
        self.check_limits()
        row, tools = conversation.row, conversation.tools
        may_rewrite = not self._options.keep_reasoning and any(each["role"] == "user" for each in messages)
        if may_rewrite or not row.tokens:
            shown = list(prompt or self.chat.prompt([*conversation.messages, *messages], tools))
            if not (row.tokens and self.chat.extends(shown, row.tokens)):
                row = Transcript()
        if row.tokens:
            shown = self.chat.continuation(conversation.messages[-1], row.tokens[-1], messages, tools)
        tokens, context = row.tokens + shown, self._options.context_tokens or sys.maxsize
        if len(tokens) >= context:
            raise self._limit(
                "context",
                f"This model's maximum context length is {context} tokens. "
                f"However, your messages resulted in {len(tokens)} tokens.",
            )
        room = min(filter(None, [self._left, context - len(tokens), self._options.turn_tokens, max_tokens]))
        sampling = replace(self._sampling, max_tokens=room, stop=(*self._sampling.stop, *stop))
        turn, self.turns = self.turns, self.turns + 1
        request = Request(tokens, sampling, self._seeds.getrandbits(63), affinity=self._affinity)
        try:
            completion = await self._sampler.generate(request)
        except Exception as error:
            self.error = error
            raise
        if len(completion.tokens) > self._left:  # requests that ran beside this one have used them
            self._check_tokens()
            completion = _cut(completion, self._left)
        self._left -= len(completion.tokens)
        if not row.tokens:
            self.rows.append(row)
            conversation.row = row
        row.observe(shown)
        row.act(completion)
        row.turns.append(turn)

        whole = completion.stop_reason == "stop"  # half a call is not run
        reply = self.chat.read(tokens, completion.tokens, tools if whole else (), stop)
        for call in reply.get("tool_calls", ()):
            self.tool_calls += 1
            if not (isinstance(call["id"], str) and re.fullmatch("[a-zA-Z0-9]{9}", call["id"])):
                call["id"] = next(self._call_ids)
        conversation.messages += [*messages, reply]
        self.stop_reason = "context" if not whole and len(row.tokens) >= context else completion.stop_reason
        self.messages = conversation.messages
        self.reply_tokens, self.refused = completion.tokens, False
        return reply

    def _check_tokens(self) -> None:
        if self._left <= 0:
            raise self._limit("length", f"The episode has used its {self._sampling.max_tokens} tokens.")

    def _limit(self, reason: str, message: str) -> LimitReached:
        self.stop_reason, self.refused = reason, True
        return LimitReached(message)


def _cut(completion: Completion, length: int) -> Completion:
    lists = (completion.tokens[:length], completion.logp[:length], completion.versions[:length])
    routes = None if completion.routes is None else completion.routes[: length - len(completion.tokens)]
    return Completion(*lists, "length", routes)
