"""Times every feature through the command that users call, beside its peer or the machine's limit.

It prints a Markdown table, and what the runs print goes to stderr. A ratio above 1 is in treadle's favour;
beside a limit, it is the share that treadle reaches. `4 x 8 x 128` is prompts, samples and the most new
tokens in a step. Models other than SmolLM2 have random weights: see random_models.py.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import speed_of_chores as chores
import speed_of_steps as steps
import workloads
from bench import Bench, Result
from sides import Sides

Case = tuple[str, Callable[[Bench], Iterator[Result]]]  # its size, and what measures it

SHAPES = {"small": (2, 4, 32), "large": (4, 8, 64)}


def case(size: str, measure: Callable[..., Iterator[Result]], *args: Any, **options: Any) -> Case:
    return size, lambda bench: measure(bench, *args, **options)


def sizes(measure: Callable[..., Iterator[Result]], small: tuple, large: tuple) -> dict[str, Case]:
    return {"small": case("small", measure, *small), "large": case("large", measure, *large)}


def grpo_with(model: str, **options: Any) -> dict[str, Case]:
    return {size: case(size, steps.grpo, model, shape, **options) for size, shape in SHAPES.items()}


# A peer's batch is the fastest that is known.
FEATURES: dict[str, dict[str, Case]] = {
    "grpo": {
        "chat": case("small", steps.grpo, "SmolLM2", (4, 8, 128), batch="4", limit=True),
        "fewshot": case("large", steps.grpo, "SmolLM2", (2, 8, 64), batch="4", limit=True, examples=3),
        "longtail": case("large", steps.grpo, "SmolLM2", (4, 4, 384), batch="2", limit=True),
        "wide": case("small", steps.grpo, "dense", (16, 2, 32), batch="8", limit=True),
    },
    "critic": grpo_with("dense", limit=True, keys={"algorithm.advantage": "gae"}),  # TRL has no PPO
    "reference": grpo_with("dense", batch="8", keys={"algorithm.kl_coef": 0.04}, trl={"beta": 0.04}),
    "lora": grpo_with("dense", batch="8", keys={"model.lora_rank": 16}, trl={"lora_rank": 16}),
    "moe": grpo_with("moe", batch="8", trl={"router_aux_loss_coef": 0}),
    "hybrid": grpo_with("hybrid", batch="8"),
    "images": grpo_with("vision", batch="8"),
    "multi_turn": sizes(steps.multi_turn, ((2, 4, 16), 2), ((4, 4, 16), 6)),
    "asynchronous": sizes(
        steps.asynchronous, ("tiny", (4, 4, 16), 16, [1, 4]), ("dense", (2, 8, 48), 5, [1])
    ),
    "ray": sizes(steps.ray, (SHAPES["small"],), (SHAPES["large"],)),
    "sft": sizes(steps.offline, ("sft", "SmolLM2", 8, 0, "2"), ("sft", "SmolLM2", 4, 8, "1")),
    "dpo": sizes(steps.offline, ("dpo", "SmolLM2", 8, 0, "2"), ("dpo", "SmolLM2", 4, 8, "1")),
    "reward_model": sizes(
        steps.offline, ("reward_model", "dense", 8, 0, "2"), ("reward_model", "dense", 4, 8, "1")
    ),
    "distill": sizes(steps.distill, ((8, 1, 32), "8"), ((16, 1, 96), "8")),
    "generate": {
        "short": case("small", steps.generate, (48, 1, 128), 0, "48"),
        "short_groups": case("small", steps.generate, (12, 4, 128), 0, "48"),
        "short_whole": case("small", steps.generate, (32, 1, 384), 0, "32"),  # most answers end by themselves
        "long": case("large", steps.generate, (16, 1, 64), 3, "8"),
        "long_groups": case("large", steps.generate, (4, 4, 64), 3, "8"),
    },
    "eval": sizes(chores.evaluate, (500,), (5000,)),
    "check": sizes(chores.check, (5000,), (50_000,)),
    "report": sizes(chores.report, (500,), (10_000,)),
    "start_up": sizes(chores.start_up, ("dense", 16), ("SmolLM2", 7000)),
    "weight_sync": sizes(chores.weight_sync, ("dense",), ("SmolLM2",)),
    "checkpoint": sizes(chores.checkpoint, ("dense",), ("SmolLM2",)),
    "export": sizes(chores.export, ("dense",), ("SmolLM2",)),
    "data": sizes(chores.data, (5000, "jsonl"), (50_000, "jsonl"))
    | {"parquet": case("large", chores.data, 50_000, "parquet")},
    "data_proto": sizes(chores.data_proto, (64, 512), (2048, 4096)),
    "growth": {
        "length": case("small", steps.longer, (1, 4, 64)),
        "steps": case("large", chores.more_steps, 500),
        "rows": case("large", chores.more_rows, 100_000),
    },
}
COLUMNS = ("feature", "input", "treadle", "unit", "beside", "its figure", "ratio", "GiB", "its GiB")


def main() -> None:
    cases = {f"{feature}/{name}": each for feature, part in FEATURES.items() for name, each in part.items()}
    parser = argparse.ArgumentParser(description=__doc__, epilog="The cases: " + " ".join(cases))
    names: dict[str, Any] = {"nargs": "+", "choices": [*FEATURES, *cases], "metavar": "NAME", "default": []}
    parser.add_argument("--gsm8k", type=Path, required=True, metavar="FILE", help="GSM8K's train.jsonl")
    parser.add_argument("--only", **names, help="features, or cases such as grpo/chat")
    parser.add_argument("--skip", **names, help="the same, to leave out")
    parser.add_argument("--size", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--batches", nargs="+", help="rows in a pass for peers to try; for sft also 4,flat")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table there")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models, data and runs there")
    parser.add_argument("--toy", action="store_true", help="tiny models and inputs, to try the command")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))

    table: list[dict[str, Any]] = []

    def show(*values: Any) -> None:
        table.append(dict(zip(COLUMNS, values, strict=True)))
        print("|", " | ".join(map(_cell, values)), "|", flush=True)
        if args.json:
            args.json.write_text(json.dumps(table, indent=1) + "\n")

    with contextlib.ExitStack() as cleanup:
        scratch = Path(args.keep or cleanup.enter_context(tempfile.TemporaryDirectory())).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        sides, gsm8k = cleanup.enter_context(Sides()), workloads.read(args.gsm8k)
        bench = Bench(gsm8k, scratch, sides, args.steps, args.alone, args.toy, args.batches)
        print("|", " | ".join(COLUMNS), "|\n|---|---|--:|---|---|--:|--:|--:|--:|", flush=True)
        for name, (size, measure) in cases.items():
            own, began = {name, name.partition("/")[0]}, time.monotonic()
            if size not in args.size or own & {*args.skip} or not own & {*(args.only or own)}:
                continue
            try:
                for result in measure(bench):
                    show(name, *_values(result))
            except Exception:
                bench.fail()
                show(name, "FAILED", *[None] * (len(COLUMNS) - 2))
            print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr, flush=True)
    sys.exit(bench.failures > 0)


def _values(result: Result) -> tuple[Any, ...]:
    ours, theirs, ratio = result.ours, result.theirs, None
    if theirs and ours.value and theirs.value:
        ratio = (ours.value / theirs.value) ** (1 if result.unit.endswith("/s") else -1)
    value, gib = theirs or (None, None)
    return result.input, ours.value, result.unit, result.beside, value, ratio, ours.gib, gib


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


if __name__ == "__main__":
    main()
