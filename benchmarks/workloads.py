"""The work that both sides are given: rows, rewards and an environment. Each reward worker loads this."""

import asyncio
import itertools
import json
import random
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
REQUEST = ' Let\'s think step by step and output the final answer after "####".'

Row = dict[str, Any]


def read(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def write(file: Path, rows: Iterable[Row]) -> Path:
    with file.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    return file


def prompts(gsm8k: list[Row], count: int, examples: int = 0, *, mixed: bool = False) -> list[Row]:
    """The first questions in file order; the worked examples are the file's last rows.

    If `mixed`, in turn they keep the first example, the first two, and so on.
    """
    worked = [message for row in gsm8k[len(gsm8k) - examples :] for message in _turn(row)]
    kept = itertools.cycle(range(1, examples + 1) if mixed and examples else [examples])
    return [{"prompt": [*worked[: 2 * next(kept)], _turn(row)[0]]} for row in gsm8k[:count]]


def examples(gsm8k: list[Row], count: int, earlier: int, *, pairs: bool) -> list[Row]:
    """Each has up to `earlier` turns before its last. A rejected response is another question's answer."""
    turns, generator, found = map(_turn, gsm8k), random.Random(0), []
    for _ in range(count):
        chat = [message for _ in range(1 + generator.randint(0, earlier)) for message in next(turns)]
        pair = {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": next(turns)[1:]}
        found.append(pair if pairs else {"messages": chat})
    return found


def numbered(gsm8k: list[Row], count: int) -> Iterator[Row]:
    """The questions again and again, each made different by its number, in verl's schema."""
    for index, row in zip(range(count), itertools.cycle(gsm8k)):
        yield {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"Problem {index}. {row['question']}"}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"].rpartition("#### ")[2]},
            "extra_info": {"index": index},
        }


def with_pictures(rows: list[Row], folder: Path) -> list[Row]:
    """Puts a picture of noise before each question."""
    from PIL import Image

    found = []
    for index, row in enumerate(rows):
        file = folder / f"{index}.png"
        Image.frombytes("RGB", (320, 240), random.Random(index).randbytes(3 * 320 * 240)).save(file)
        parts = [{"type": "image"}, {"type": "text", "text": row["prompt"][-1]["content"]}]
        found.append({"prompt": [{"role": "user", "content": parts}], "images": [str(file)]})
    return found


def hash_reward(solution_str: str) -> float:
    """Differs between responses, so that no trainer can skip a group."""
    return zlib.crc32(solution_str.encode()) / 2**32


async def slow_reward(solution_str: str) -> float:
    """Waits for a log-normal time: 0.1 s at the median, and over 1.6 s for one response in a hundred."""
    generator = random.Random(solution_str)
    await asyncio.sleep(0.1 * generator.lognormvariate(0, 1.2))
    return generator.random()


class Doubter:
    """An environment that is never satisfied."""

    async def reset(self) -> None:
        return None

    async def step(self, reply: str) -> tuple[str, float, bool]:
        return f"Check your {len(reply)} characters, and try again.", hash_reward(reply), False


def _turn(row: Row) -> list[dict[str, str]]:
    texts = {"user": row["question"] + REQUEST, "assistant": row["answer"]}
    return [{"role": role, "content": text} for role, text in texts.items()]
