"""Real chat templates on a tokenizer of bytes, a sampler that follows a script, and a small server."""

import asyncio
import contextlib
import functools
import importlib.util
import re
from pathlib import Path

import transformers
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from treadle.protocol import Completion, Sampling
from treadle.rollout import Agent, AgentOptions, Chat, Task

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUESTION = [{"role": "user", "content": "What is 1 + 2?"}]


@functools.cache
def tokenizer(name="qwen3"):
    """A token for each byte, one for "ab", and those that the template's own tokenizer has as special."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=sorted({*re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]", template)}),
        chat_template=template,
    )


class Script:
    """Gives each reply in turn, as text or as ids, and then the last one for ever."""

    def __init__(self, replies, template="qwen3", end="<|im_end|>"):
        self.tokenizer = tokenizer(template)
        self.replies = [self.tokenizer.encode(r + end) if isinstance(r, str) else r for r in replies]
        self.requests = []

    async def generate(self, request):
        whole = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        if isinstance(whole, Exception):
            raise whole
        tokens = whole[: request.sampling.max_tokens]
        return Completion(
            tokens, [-0.5] * len(tokens), [0] * len(tokens), "stop" if tokens == whole else "length"
        )

    def shown(self, turn):
        return self.tokenizer.decode(self.requests[turn].tokens)


def play(script, max_tokens=2000, messages=QUESTION, **options):
    async def run():
        async with Agent(AgentOptions(**options), Chat(script.tokenizer)) as agent:
            return await agent.play(
                script, Task(messages, ground_truth="3"), Sampling(max_tokens=max_tokens), 0
            )

    return asyncio.run(run())


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def sampled(row):
    return [token for token, chosen in zip(row.tokens, row.sampled, strict=True) if chosen]


def answers(outcome):
    return [message["content"] for message in outcome.messages if message["role"] == "tool"]


@contextlib.asynccontextmanager
async def serving(path, handler):
    """The URL of a server on loopback."""
    app = web.Application()
    app.router.add_route("*", path, handler)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
