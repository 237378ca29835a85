"""Times the fused head, forward and backward, beside its bare matrix products and plain PyTorch."""

import argparse
import importlib
import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from treadle.kernels.head import Head, TokenStats, chunk, head_loss

SHAPES = {"cpu": (1024, 576, 49_152), "cuda": (16_384, 2048, 151_936)}  # tokens, hidden, vocabulary
UNIT = 128  # tokens in a response
ENTROPY_BONUS = 0.01

Step = Callable[[], object]


def measure(
    device: str,
    shape: tuple[int, int, int] | None = None,
    dtype: torch.dtype | None = None,
    repeats: int = 5,
) -> dict[str, Any]:
    """Median seconds and peak extra bytes of each way, and the fused head's ratios to the others.

    Args:
        shape: tokens, hidden size and vocabulary; by default that of `SHAPES` for the device.
        dtype: by default float32 on the CPU, and bfloat16 elsewhere.
    """
    on_cpu = torch.device(device).type == "cpu"
    tokens, width, vocab = shape or SHAPES["cpu" if on_cpu else "cuda"]
    dtype = dtype or (torch.float32 if on_cpu else torch.bfloat16)
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device, dtype=dtype).requires_grad_()
    weight = (torch.randn(vocab, width, device=device, dtype=dtype) * 2 / width**0.5).requires_grad_()
    ids = torch.randint(vocab, (tokens,), device=device)

    def training(loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Step:
        return lambda: torch.autograd.grad(loss(hidden, weight, ids), (hidden, weight))

    losses = {"fused": fused_loss, "plain": plain_loss, **({} if on_cpu else rival_losses())}
    steps = {name: training(loss) for name, loss in losses.items()}
    # The fused head goes first, so that its figure includes the buffer that it keeps.
    memory = {name: peak_bytes(step, device) for name, step in steps.items()}
    steps["products"] = bare_products(hidden.detach(), weight.detach(), vocab)
    if on_cpu:
        steps["tiled_products"] = bare_products(hidden.detach(), weight.detach(), chunk.CPU_TILE)
    # The ways take turns, so that a slow spell of the machine falls on all. The first round warms up.
    rounds = [{name: timed(step, device) for name, step in steps.items()} for _ in range(repeats + 1)]
    seconds = {name: statistics.median(times[name] for times in rounds[1:]) for name in steps}
    products = min(value for name, value in seconds.items() if name.endswith("products"))
    return {
        "shape": {"tokens": tokens, "hidden": width, "vocab": vocab, "dtype": str(dtype)},
        "seconds": seconds,
        "peak_bytes": memory,
        "time_over_products": seconds["fused"] / products,
        "speedup_over_plain": seconds["plain"] / seconds["fused"],
        "memory_over_plain": memory["fused"] / memory["plain"],
    }


def fused_loss(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    def loss(_first: int, _end: int, stats: TokenStats) -> Tensor:
        return -(stats.logp + ENTROPY_BONUS * stats.entropy).sum() / len(ids)

    return head_loss(hidden, Head(weight), ids, loss, [*range(0, len(ids), UNIT), len(ids)])


def plain_loss(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    logp = torch.log_softmax(hidden @ weight.T, 1, dtype=torch.float32)
    entropy = -(logp.exp() * logp).sum(1)
    return -(logp.gather(1, ids[:, None])[:, 0] + ENTROPY_BONUS * entropy).mean()


def rival_losses() -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """Other fused heads, where installed. They do less: cross-entropy alone, with no entropy term."""
    losses: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {}
    if importlib.util.find_spec("liger_kernel"):
        module = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
        liger = module.LigerFusedLinearCrossEntropyLoss()
        losses["liger"] = lambda hidden, weight, ids: liger(weight, hidden, ids)
    if importlib.util.find_spec("cut_cross_entropy"):
        losses["cut_cross_entropy"] = importlib.import_module("cut_cross_entropy").linear_cross_entropy
    return losses


def bare_products(hidden: Tensor, weight: Tensor, tile: int) -> Step:
    """The three products that training needs, `tile` ids at a time, into memory allocated beforehand."""
    parts = [(w, hidden.new_empty(len(hidden), len(w)), torch.empty_like(w)) for w in weight.split(tile)]
    d_hidden = torch.empty_like(hidden)

    def step() -> None:
        for part, logits, d_part in parts:
            torch.mm(hidden, part.T, out=logits)
            torch.mm(logits, part, out=d_hidden)
            torch.mm(logits.T, hidden, out=d_part)

    return step


def timed(step: Step, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


def peak_bytes(step: Step, device: str) -> int:
    """The most that `step` has allocated at one time, its gradients included."""
    if torch.device(device).type == "cpu":
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            step()
        assert recorded.profiler is not None
        events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return int(max(itertools.accumulate(event.nbytes() for event in events)))
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    step()
    return int(module.max_memory_allocated(device) - before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("TOKENS", "HIDDEN", "VOCAB"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    report = measure(args.device, args.shape, args.dtype and getattr(torch, args.dtype), args.repeats)
    print(json.dumps(report, indent=2))
