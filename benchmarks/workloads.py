"""The work that both trainers are given: prompts, reward and sizes."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
REQUEST = ' Let\'s think step by step and output the final answer after "####".'


@dataclass(frozen=True)
class Workload:
    examples: int  # worked examples before the question
    prompts: int  # a step
    samples: int  # a prompt
    max_tokens: int
    trl_micro_batch: int  # the rows at which TRL is fastest


WORKLOADS = {
    "chat": Workload(examples=0, prompts=4, samples=8, max_tokens=128, trl_micro_batch=4),
    "fewshot": Workload(examples=3, prompts=2, samples=8, max_tokens=64, trl_micro_batch=4),
    "longtail": Workload(examples=0, prompts=4, samples=4, max_tokens=384, trl_micro_batch=2),
}


def conversations(gsm8k: Path, workload: Workload, steps: int) -> list[list[dict[str, str]]]:
    """The first questions of GSM8K in file order; the worked examples are the file's last rows."""
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()]

    def ask(row: dict[str, str]) -> dict[str, str]:
        return {"role": "user", "content": row["question"] + REQUEST}

    examples = []
    for row in rows[len(rows) - workload.examples :]:
        examples += [ask(row), {"role": "assistant", "content": row["answer"]}]
    return [[*examples, ask(row)] for row in rows[: workload.prompts * steps]]


def hash_reward(solution_str: str) -> float:
    """Differs between responses, so that no trainer can skip a group."""
    return zlib.crc32(solution_str.encode()) / 2**32
