"""Times attention and FrozenLinear on the CPU at the shapes of SmolLM2-135M, beside PyTorch's kernels."""

import argparse
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

from treadle.kernels import FrozenLinear, Segments, attention

LAYERS, HEADS, KV_HEADS, D = 30, 9, 3, 64
WEIGHTS = ([(576, 576), (192, 576), (1536, 576)] * 2 + [(576, 1536)]) * LAYERS + [(49152, 576)]


def milliseconds(run: Callable[[], object], repeat: int = 5) -> float:
    return 1000 * min(timeit.repeat(run, number=1, repeat=repeat))


def train(prompt: int, samples: int, response: int) -> str:
    """One layer, forward and backward. SDPA takes a row for each sample, so it repeats the prompt."""
    tokens = prompt + samples * response
    paths = [[*range(prompt), *range(start, start + response)] for start in range(prompt, tokens, response)]
    keys = torch.tensor([*range(prompt), *(row for path in paths for row in path)])
    segments = Segments.from_counts(keys, [prompt, *map(len, paths)], [prompt] + [response] * samples, "cpu")
    q, k, v = (torch.randn(tokens, heads, D, requires_grad=True) for heads in (HEADS, KV_HEADS, KV_HEADS))
    rows = [x.detach()[torch.tensor(paths)].transpose(1, 2).requires_grad_() for x in (q, k, v)]

    def ours() -> None:
        torch.autograd.grad(attention(q, k, v, segments, scale=D**-0.5), (q, k, v), q)

    def sdpa() -> None:
        out = F.scaled_dot_product_attention(rows[0], rows[1], rows[2], is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, rows, rows[0])

    pairs = (prompt * (prompt + 1) + samples * response * (2 * prompt + response + 1)) / 2
    time = milliseconds(ours)
    rate = 7 * 2 * pairs * HEADS * D / time / 1e6  # two products forward, five backward
    return f"{time:.1f} ms, {rate:.0f} GFLOP/s; SDPA {milliseconds(sdpa, 2):.1f} ms"


@torch.inference_mode()
def decode(groups: int, samples: int, prompt: int, response: int) -> str:
    """All layers of one step. Each earlier step has taken one new row of the cache for each sample."""
    batch, shared = groups * samples, groups * prompt
    rows = shared + batch * response
    prompts = torch.arange(shared).view(groups, prompt).repeat_interleave(samples, 0)
    keys = torch.cat([prompts, torch.arange(shared, rows).view(response, batch).T], 1).flatten()
    q, cache = torch.randn(batch, HEADS, D), torch.randn(2, rows, KV_HEADS, D)
    layers = [cache.clone().unbind() for _ in range(LAYERS)]

    def step() -> None:
        segments = Segments.from_counts(keys, [prompt + response] * batch, [1] * batch, "cpu")
        for k, v in layers:
            attention(q, k, v, segments, scale=D**-0.5)

    return f"{milliseconds(step):.1f} ms"


@torch.inference_mode()
def linear(rows: int, weights: list[torch.Tensor]) -> str:
    layers = [FrozenLinear(weight, None) for weight in weights]
    inputs = [torch.randn(rows, weight.shape[1]) for weight in weights]
    time = milliseconds(lambda: [layer(x).shape for layer, x in zip(layers, inputs, strict=True)])
    plain = milliseconds(lambda: [F.linear(x, w).shape for w, x in zip(weights, inputs, strict=True)], 3)
    rate = 2 * rows * sum(weight.numel() for weight in weights) / time / 1e6
    return f"{time:.1f} ms, {rate:.0f} GFLOP/s; F.linear {plain:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    torch.set_default_dtype(getattr(torch, parser.parse_args().dtype))
    for group in [(740, 8, 64), (110, 8, 128), (110, 4, 384)]:
        print("train: prompt {}, {} samples of {}:".format(*group), train(*group))
    for batch in [(2, 8, 740, 32), (4, 8, 110, 64), (4, 4, 110, 192), (4, 1, 110, 384)]:
        print("decode: {} prompts x {} samples, {} + {} keys:".format(*batch), decode(*batch))
    blanks = {shape: torch.randn(shape) for shape in set(WEIGHTS)}
    weights = [blanks[shape].clone() for shape in WEIGHTS]
    for rows in (4, 16, 32, 64):
        print(f"linear: all layers, {rows} rows:", linear(rows, weights))
    print("linear: one block, 2048 rows:", linear(2048, weights[:7]))


if __name__ == "__main__":
    main()
