"""Times many episodes whose tool sleeps, and the turns of a long one.

The native sampler runs a tiny random model. Such a model calls no tool, so a call is put at the end of
what it has sampled.
"""

import argparse
import asyncio
import importlib.util
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import random_models
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from treadle.engines import ModelOptions
from treadle.protocol import Completion, Request, Sampling
from treadle.rollout import Agent, AgentOptions, Chat, NativeOptions, NativeSampler, Task

SAMPLED, CALLS = 8, 3  # tokens in a turn, and calls in each of the many episodes
WORDS = ["<|im_end|>", "<|im_start|>", '<tool_call>{"name":"wait","arguments":{}}</tool_call>']


class Calling:
    """Notes when each episode's requests began and ended."""

    def __init__(self, sampler: NativeSampler) -> None:
        self.sampler = sampler
        self.requests: list[Request] = []
        self.spans: dict[Any, list[tuple[float, float]]] = defaultdict(list)

    async def generate(self, request: Request) -> Completion:
        self.requests.append(request := replace(request, sampling=Sampling(max_tokens=SAMPLED)))
        start = time.perf_counter()
        done = await self.sampler.generate(request)
        self.spans[asyncio.current_task()].append((start, time.perf_counter()))
        words = [max(token, len(WORDS)) for token in done.tokens]
        return Completion([*words, 2, 0], [*done.logp, 0, 0], [*done.versions, 0, 0], "stop")


def chat() -> Chat:
    words = [*WORDS, *(f"w{i}" for i in range(len(WORDS), random_models.SHAPES["tiny"]["vocab_size"]))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trl: Any = importlib.util.find_spec("trl")
    template = (Path(trl.origin).parent / "chat_templates/qwen2_5.jinja").read_text()
    options = {"extra_special_tokens": WORDS[:2], "chat_template": template}
    return Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options))


def tool(plain: bool) -> Callable[..., Any]:
    def blocking(extra_info: dict) -> str:
        time.sleep(extra_info["sleeps"].pop())
        return "done"

    async def awaiting(extra_info: dict) -> str:
        await asyncio.sleep(extra_info["sleeps"].pop())
        return "done"

    chosen: Any = blocking if plain else awaiting
    chosen.__name__ = "wait"
    return chosen


async def play(sampler: Any, sleeps: list[list[float]], plain: bool) -> tuple[float, list[asyncio.Task]]:
    options = AgentOptions(tools=(tool(plain),), max_turns=len(sleeps[0]) + 1)
    texts = random_models.texts(len(sleeps), 16)
    tasks = [
        Task([{"role": "user", "content": text}], extra_info={"sleeps": own})
        for text, own in zip(texts, sleeps, strict=True)
    ]
    async with Agent(options, chat()) as agent:
        start, sampling = time.perf_counter(), Sampling(max_tokens=10**6)
        playing = [
            asyncio.create_task(agent.play(sampler, task, sampling, n)) for n, task in enumerate(tasks)
        ]
        played = await asyncio.gather(*playing)
        assert all(
            each.counts["turns"] == options.max_turns and not each.counts["tool_errors"] for each in played
        )
        return time.perf_counter() - start, playing


async def many(folder: str, count: int, plain: bool) -> dict[str, Any]:
    generator = random.Random(0)
    sleeps = [[generator.uniform(1, 3) for _ in range(CALLS)] for _ in range(count)]
    calling = Calling(
        NativeSampler(ModelOptions(path=folder), NativeOptions(max_sequences=count), longest=512)
    )
    wall, playing = await play(calling, sleeps, plain)
    generating = [sum(end - start for start, end in calling.spans[task]) for task in playing]
    waiting, generation = max(zip(map(sum, sleeps), generating, strict=True), key=sum)
    figures = {"wall_s": wall, "waiting_s": waiting, "generation_s": generation}
    return {"tool": "plain" if plain else "async", **figures, "ratio": wall / (waiting + generation)}


async def long(folder: str, turns: int) -> list[dict[str, float]]:
    """Medians over ten turns."""
    sampler = NativeSampler(ModelOptions(path=folder), NativeOptions(max_sequences=1))
    calling, computed = Calling(sampler), defaultdict[int, int](int)

    def count(_: Any, inputs: tuple[torch.Tensor]) -> None:
        computed[len(calling.requests) - 1] += inputs[0].numel()

    sampler._model.get_input_embeddings().register_forward_pre_hook(count)
    await play(calling, [[0] * turns], plain=False)
    (spans,) = calling.spans.values()
    return [
        {
            "turn": last,
            "context": len(calling.requests[last].tokens),
            "tokens_computed": statistics.median(computed[n] for n in ten),
            "in_sampler_ms": 1000 * statistics.median(spans[n][1] - spans[n][0] for n in ten),
            "outside_ms": 1000 * statistics.median(spans[n][0] - spans[n - 1][1] for n in ten),
        }
        for last in (10, turns // 2, turns)
        for ten in [range(last - 9, last + 1)]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        random_models.save("tiny", Path(folder), torch.device("cpu"))
        results = [asyncio.run(many(folder, arguments.episodes, plain)) for plain in (False, True)]
        for result in [*results, *asyncio.run(long(folder, arguments.turns))]:
            print(json.dumps({k: round(v, 2) if isinstance(v, float) else v for k, v in result.items()}))


if __name__ == "__main__":
    main()
