"""Random batches for the tests, and calls that go by a function's signature."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import Tensor

Batch = dict[str, Any]


def call(function: Callable[..., Any], *sources: Mapping[str, Any], **more: Any) -> Any:
    """Calls `function` with whichever of the given names it takes."""
    known = {name: value for source in (*sources, more) for name, value in source.items()}
    return function(**{name: known[name] for name in inspect.signature(function).parameters if name in known})


def random_batch(seed: int, rows: int = 9, tokens: int = 9, *, ragged: bool = True) -> Batch:
    """In float64, with interleaved groups. A ragged mask has holes, and at times empty rows."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape or (rows, tokens), generator=generator, dtype=torch.float64)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape or (rows, tokens), generator=generator, dtype=torch.float64)

    mask = (torch.arange(tokens) < (uniform(rows, 1) * (tokens + 1)).floor()) & (uniform() < 0.8)
    batch = {name: -uniform() for name in ("logp", "old_logp", "ref_logp", "rollout_logp", "teacher_logp")}
    batch |= {name: normal() for name in ("rewards", "values", "old_values", "returns", "advantages")}
    batch |= {name: normal(rows, tokens, 5).log_softmax(2)[..., :3] for name in TOP_K}
    p = batch["old_logp"].exp()
    return batch | {
        "mask": mask if ragged else torch.ones_like(mask),
        "sum_prob_squared": p**2 + (1 - p) ** 2 * uniform(),
        "entropy": uniform(),
        "selected": uniform() < 0.3,
        "groups": (uniform(rows) * 3).long() * 10**12 - 7,
        "greedy_scores": normal(rows),
        "win_rates": uniform(rows),
        "reward_components": normal(2, rows),
    }


TOP_K = ("topk_logp", "teacher_topk_logp")


def for_random_batches(test: Callable[..., None]) -> Callable[..., None]:
    """Runs a test on the same few values of `batch` each time."""
    batches = st.builds(
        random_batch, st.integers(0, 2**31), st.integers(1, 5).map(lambda n: 2 * n), st.integers(1, 9)
    )
    quick = settings(max_examples=12, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    return quick(given(batch=batches)(test))


def take(batch: Batch, rows: Tensor | slice) -> Batch:
    return {name: x[:, rows] if name == "reward_components" else x[rows] for name, x in batch.items()}


def per_token(batch: Batch) -> list[str]:
    return [name for name, x in batch.items() if x.dim() >= 2 and name != "reward_components"]
