"""Times GRPO in treadle and in TRL, one after the other, on the same prompts, reward and sizes.

The figure is response tokens generated and trained each second, after one warm-up step.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from jobs import Job
from workloads import MODEL, WORKLOADS, conversations

from treadle.engines import models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--trl-micro-batch", type=int, help="rows; by default each workload's fastest")
    parser.add_argument("--only", choices=["treadle", "trl"])
    args = parser.parse_args()
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    # Both get the precision that this hardware is faster at.
    dtype = str(models.compute_dtype("auto", models.default_device())).removeprefix("torch.")

    for name in args.workloads:
        workload = WORKLOADS[name]
        prompts = conversations(args.gsm8k, workload, 1 + args.steps)
        micro_batch = args.trl_micro_batch or workload.trl_micro_batch
        job = Job(MODEL, dtype, prompts, workload.prompts, workload.samples, workload.max_tokens, micro_batch)
        results: dict[str, Any] = {
            side: job.run(side) for side in ([args.only] if args.only else ["treadle", "trl"])
        }
        if not args.only:
            results["speedup"] = round(results["treadle"]["tokens_per_s"] / results["trl"]["tokens_per_s"], 2)
        print(json.dumps({"workload": name, "dtype": dtype, **results}), flush=True)


if __name__ == "__main__":
    main()
