"""Times `treadle generate` beside transformers' batched `generate`, on the same prompts.

The figure is response tokens each second, once the model is loaded. transformers runs with each of several
batch sizes, and its best counts.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from jobs import run_script
from workloads import MODEL, WORKLOADS, conversations

from treadle.engines import models

# The workload whose prompts and limit it has, the responses in all, and the batch sizes to try.
SIZES = {"short": ("chat", 48, [24, 48]), "long": ("fewshot", 16, [4, 8, 16])}


def prompts(gsm8k: Path, workload: str, count: int) -> list[list[dict[str, str]]]:
    """Their lengths are mixed: in turn they keep the first worked example, the first two, and so on."""
    examples = WORKLOADS[workload].examples
    chats = conversations(gsm8k, WORKLOADS[workload], count)[:count]
    return [[*chat[: 2 * (1 + i % examples)], chat[-1]] if examples else chat for i, chat in enumerate(chats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--samples", nargs="+", type=int, default=[1, 4], help="responses to a prompt")
    parser.add_argument("--batches", nargs="*", type=int, help="the responses in a batch of transformers")
    args = parser.parse_args()
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    dtype = str(models.compute_dtype("auto", models.default_device())).removeprefix("torch.")

    for name in args.workloads:
        workload, responses, batches = SIZES[name]
        for samples in args.samples:
            job = {"model": MODEL, "dtype": dtype, "samples": samples}
            job |= {"max_tokens": WORKLOADS[workload].max_tokens}
            job |= {"prompts": prompts(args.gsm8k, workload, responses // samples)}
            ours = run_script("run_generate.py", job)
            sizes = batches if args.batches is None else args.batches
            peers = {size: run_script("run_generate.py", job | {"batch": size}) for size in sizes}
            result: dict[str, Any] = {"workload": name, "samples": samples, "dtype": dtype, "treadle": ours}
            if peers:
                best = max(peer["tokens_per_s"] for peer in peers.values())
                result |= {"transformers": peers, "speedup": round(ours["tokens_per_s"] / best, 2)}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
