"""Dense float64 attention, and the random prefix trees that every implementation is checked on."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.attention import Segments

TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Case:
    sequences: list[list[int]]  # the key rows of each segment
    query_counts: list[int]
    heads: int = 6
    kv_heads: int = 2
    d: int = 16
    dv: int = 16
    window: int | None = None
    softcap: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"scale": self.d**-0.5, "window": self.window, "softcap": self.softcap}

    def segments(self, device: str = "cpu") -> Segments:
        """The keys end in rows that no segment names, as a static buffer does."""
        keys = torch.tensor([row for rows in self.sequences for row in rows] + [-1, 2**30])
        return Segments.from_counts(keys, [len(rows) for rows in self.sequences], self.query_counts, device)

    def inputs(self, dtype: torch.dtype, device: str = "cpu") -> list[Tensor]:
        """q and k are transposed views, and the unused rows of k and v are NaN."""
        torch.manual_seed(0)
        used = {row for rows in self.sequences for row in rows}
        rows = max(used, default=0) + 3
        q = torch.randn(self.heads, sum(self.query_counts), self.d).transpose(0, 1)
        k = torch.randn(self.kv_heads, rows, self.d).transpose(0, 1)
        v = torch.randn(rows, self.kv_heads, self.dv)
        unused = sorted(set(range(rows)) - used)
        k[unused] = v[unused] = torch.nan
        return [x.to(device, dtype) for x in (q, k, v)]

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for rows, queries in zip(self.sequences, q.split(self.query_counts), strict=True):
            keys, values = (x[rows].repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
            scores = queries.transpose(0, 1) @ keys.permute(1, 2, 0) * self.d**-0.5
            if self.softcap:
                scores = (scores / self.softcap).tanh() * self.softcap
            before = len(rows) - len(queries)
            visible = torch.ones_like(scores, dtype=torch.bool).tril(before)
            if self.window:
                visible = visible.triu(before - self.window + 1)
            outputs.append(scores.where(visible, -torch.inf).softmax(-1) @ values.transpose(0, 1))
        return torch.cat(outputs, 1).transpose(0, 1)

    def check(
        self, attend: Callable[..., Tensor], dtype: torch.dtype, device: str = "cpu", *, grad: bool
    ) -> None:
        inputs = [x.requires_grad_(grad) for x in self.inputs(dtype, device)]
        exact = [x.detach().double().requires_grad_(grad) for x in inputs]
        out, expected = attend(*inputs, self.segments(device), **self.options), self.reference(*exact)
        assert (out.dtype, out.is_contiguous()) == (dtype, True)
        pairs = [(out, expected)]
        if grad:
            seed = torch.randn_like(expected).to(dtype)
            grads = (
                torch.autograd.grad(out, inputs, seed),
                torch.autograd.grad(expected, exact, seed.double()),
            )
            pairs += zip(*grads, strict=True)
        for actual, wanted in pairs:
            size = max(1.0, wanted.abs().max().item() / 4)
            torch.testing.assert_close(actual.double(), wanted, atol=TOLERANCE[dtype] * size, rtol=0)


def random_case(seed: int, *, decode: bool = False, longest: int = 200, **fixed: Any) -> Case:
    """Segments that each continue some prefix of an earlier one, usually their neighbour."""
    rng = random.Random(seed)
    fresh = iter(rng.sample(range(8 * longest), 8 * longest))
    sequences: list[list[int]] = []
    for _ in range(rng.randint(1, 7)):
        parent = rng.choice([[], *sequences, *sequences[-1:] * 4])
        prefix = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        own = rng.choice([0 if prefix else 1, 1, rng.randint(1, 20), rng.randint(1, longest)])
        sequences.append(prefix + [next(fresh) for _ in range(own)])
    counts = [1 if decode else rng.choice([1, len(rows), rng.randint(1, len(rows))]) for rows in sequences]
    kv_heads, d = rng.randint(1, 3), rng.choice([1, 7, 16, 40, 64, 80])
    drawn = {
        "heads": kv_heads * rng.choice([1, 2, 3, 7]),
        "kv_heads": kv_heads,
        "d": d,
        "dv": rng.choice([d, d, 5, 48]),
        "window": rng.choice([None, None, 1, rng.randint(2, longest)]),
        "softcap": rng.choice([None, None, 1.5, 50.0]),
    }
    return Case(sequences, counts, **(drawn | fixed))
