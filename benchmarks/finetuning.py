"""Times `treadle sft` and `treadle dpo` beside TRL, on the same examples in the same steps.

The figure is the examples' tokens each second, after one warm-up step. TRL runs with each of several
settings, and its best counts.
"""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

from jobs import run_script
from workloads import MODEL, REQUEST

from treadle.engines import models

# The examples in a step, and the most earlier questions and answers in one.
WORKLOADS = {"short": (8, 0), "long": (4, 8)}


def examples(gsm8k: Path, app: str, count: int, earlier: int) -> list[dict[str, Any]]:
    """No two share a question. A rejected response is another question's answer."""
    rows, generator = map(json.loads, gsm8k.read_text().splitlines()), random.Random(0)

    def turn() -> list[dict[str, str]]:
        row = next(rows)
        texts = {"user": row["question"] + REQUEST, "assistant": row["answer"]}
        return [{"role": role, "content": text} for role, text in texts.items()]

    found = []
    for _ in range(count):
        chat = [message for _ in range(1 + generator.randint(0, earlier)) for message in turn()]
        pair = {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": turn()[1:]}
        found.append({"messages": chat} if app == "sft" else pair)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--apps", nargs="+", choices=["sft", "dpo"], default=["sft", "dpo"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument(
        "--trl",
        nargs="*",
        default=["1", "2", "4", "4,flat"],
        help="examples in a pass; flat is without padding",
    )
    args = parser.parse_args()
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    dtype = str(models.compute_dtype("auto", models.default_device())).removeprefix("torch.")

    for app in args.apps:
        for name in args.workloads:
            size, earlier = WORKLOADS[name]
            rows = examples(args.gsm8k, app, size * (1 + args.steps), earlier)
            job = {"app": app, "model": MODEL, "dtype": dtype, "rows": rows, "size": size}
            ours = run_script("run_finetuning.py", job)
            settings = [each for each in args.trl if app == "sft" or "flat" not in each]  # its DPO pads
            peers = {each: run_script("run_finetuning.py", job | {"trl": each}) for each in settings}
            best = max((peer["tokens_per_s"] for peer in peers.values()), default=None)
            speedup = best and round(ours["tokens_per_s"] / best, 2)
            print(
                json.dumps(
                    {
                        "app": app,
                        "workload": name,
                        "dtype": dtype,
                        "treadle": ours,
                        "trl": peers,
                        "speedup": speedup,
                    }
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
