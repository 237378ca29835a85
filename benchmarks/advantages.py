"""Times each advantage estimator beside verl's, and checks that the two agree.

pip install --no-deps --target /tmp/verl verl==0.9.1
python benchmarks/advantages.py /tmp/verl [--only NAME ...]
"""

import argparse
import functools
import importlib
import inspect
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

import torch

from treadle import algos

OPTIONS = {"gamma": 0.99, "lam": 0.95, "count": "rewards", "zero_tail": True}


class Config(dict[str, Any]):
    """verl reads its options both as keys and as attributes."""

    __getattr__ = dict.get


def load_verl(folder: Path) -> Any:
    """verl's `core_algos`, without the `__init__` files that import Ray and Hydra."""
    for name in ("verl", "verl.utils", "verl.trainer", "verl.trainer.ppo"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    for name in ("omegaconf", "verl.trainer.config", "verl.workers.config"):  # Only their types are named.
        sys.modules[name] = Mock(DictConfig=dict, AlgoConfig=list, ActorConfig=Config)
    vars(sys.modules["verl.utils"]).update(
        as_torch_index=importlib.import_module("verl.utils.groupwise").as_torch_index,
        group_mean_std=importlib.import_module("verl.utils.groupwise").group_mean_std,
    )
    return importlib.import_module("verl.trainer.ppo.core_algos")


def make_inputs(rows: int, tokens: int, *, holes: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same batch under our names and under verl's: shuffled groups of 8, with int64 masks as in verl."""
    torch.manual_seed(0)
    positions = torch.arange(tokens)
    attention = positions < torch.randint(tokens // 4, tokens + 1, (rows, 1))
    tool_output = (positions >= tokens // 16) & (positions < tokens // 8)
    mask = (attention & ~tool_output if holes else attention).long()
    probs = torch.rand(rows, tokens) * 0.9 + 0.01
    ours: dict[str, Any] = {
        "rewards": algos.last_token_rewards(torch.rand(rows), mask),
        "mask": mask,
        "groups": torch.randperm(rows) // 8,
        "values": torch.randn(rows, tokens),
        "greedy_scores": torch.rand(rows),
        "old_logp": probs.log(),
        "sum_prob_squared": probs**2 + (1 - probs) ** 2 / 2,
        "reward_components": torch.rand(2, rows),
    }
    theirs = {
        "token_level_rewards": ours["rewards"],
        "response_mask": mask,
        "index": ours["groups"].numpy(),
        "values": ours["values"],
        "reward_baselines": ours["greedy_scores"],
        "old_log_probs": ours["old_logp"],
        "sum_pi_squared": ours["sum_prob_squared"],
        "non_tensor_batch": dict(zip("ab", ours["reward_components"].numpy(), strict=True)),
        "batch": {"prompts": torch.empty(rows, 0), "attention_mask": attention.long()},
        "config": Config(OPTIONS, gdpo_reward_keys=["a", "b"]),
    }
    return ours | OPTIONS, theirs | OPTIONS


def bind(function: Callable[..., Any], known: dict[str, Any]) -> Callable[[], Any]:
    names = inspect.signature(function).parameters
    return functools.partial(function, **{name: known[name] for name in names if name in known})


def milliseconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("verl", type=Path, help="the folder that verl is installed in")
    parser.add_argument(
        "--only", nargs="+", default=[*algos.ADVANTAGES, "grpo_vectorized", "rloo_vectorized"]
    )
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    verl = load_verl(args.verl)
    inputs = functools.cache(functools.partial(make_inputs, args.rows, args.tokens))

    print(f"{args.rows} x {args.tokens}, {torch.get_num_threads()} threads, median of {args.repeats}\n")
    print("| estimator | treadle, ms | verl, ms | speed-up | largest difference |\n|---|--:|--:|--:|--:|")
    for name in args.only:
        # verl's plain token baseline is not meant for tool output.
        our_inputs, their_inputs = inputs(holes=name != "optimal_token_baseline")
        ours = bind(algos.ADVANTAGES[name.removesuffix("_vectorized")], our_inputs)
        theirs = bind(verl.get_adv_estimator_fn(name), their_inputs)
        # These first calls are also the warm-up.
        actual, expected = ours()[0] if name == "gae" else ours(), theirs()[0] * our_inputs["mask"]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        difference = (actual - expected).abs().max()
        turns = [(milliseconds(ours), milliseconds(theirs)) for _ in range(args.repeats)]
        our_time, their_time = map(statistics.median, zip(*turns, strict=True))
        figures = f"{our_time:,.0f} | {their_time:,.0f} | {their_time / our_time:.1f} | {difference:.0e}"
        print(f"| `{name}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
