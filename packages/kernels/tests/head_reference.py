"""The head written plainly in float64, and comparisons with it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.kernels.head import Head, TokenStats, head_loss, token_stats


def plain_stats(hidden: Tensor, head: Head, ids: Tensor, top_ids: Tensor | None = None) -> TokenStats:
    """`top_ids` are taken as given, since ties may fall either way; `top_logp` is still checked."""
    raw = hidden.double()
    if head.weight is not None:
        raw = raw @ head.weight.double().T
    logits = head.scale * (raw if head.bias is None else raw + head.bias.double())
    if head.softcap:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    logp = torch.log_softmax(logits / head.temperature, 1)
    p = logp.exp()
    top_logp = None
    if top_ids is not None:
        top_logp = logp.gather(1, top_ids)
        torch.testing.assert_close(top_logp, logp.topk(top_ids.shape[1]).values)
        assert (top_ids.sort(1).values.diff() > 0).all()
    chosen = logp.gather(1, ids[:, None])[:, 0] if ids.ndim == 1 else logp.gather(1, ids)
    entropy = -(p * logp.masked_fill(p == 0, 0)).sum(1)
    return TokenStats(chosen, entropy, top_ids, top_logp, p.square().sum(1))


def problem(
    tokens: int,
    vocab: int,
    *,
    k: int | None = None,
    weight: bool = True,
    bias: bool = False,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    seed: int = 0,
    **options: float | None,
) -> tuple[Tensor, Head, Tensor]:
    """Random inputs on a coarse grid, so that their raw products are exact even in bfloat16."""
    generator = torch.Generator().manual_seed(seed)

    def grid(*shape: int) -> Tensor:
        return (torch.randint(-4, 5, shape, generator=generator) / 4).to(device, dtype).requires_grad_()

    hidden = grid(tokens, 15 if weight else vocab)
    head = Head(grid(vocab, 15) if weight else None, grid(vocab) if bias else None, **options)
    return hidden, head, torch.randint(vocab, (tokens, k) if k else (tokens,), generator=generator).to(device)


def objective(stats: TokenStats, first_token: int = 0) -> Tensor:
    """A loss that is not linear in any statistic, and weighs each token differently."""
    terms = stats.entropy.sin()
    for field in (stats.logp, stats.top_logp, stats.sum_squares):
        if field is not None:
            values = torch.asinh(field + 1)
            terms = terms + (values if field.ndim == 1 else values.sum(1))
    position = torch.arange(len(terms), device=terms.device) + first_token
    return (terms * position.cos()).sum()


def inputs(hidden: Tensor, head: Head) -> list[Tensor]:
    return [x for x in (hidden, head.weight, head.bias) if x is not None and x.requires_grad]


def assert_same_gradients(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, want in zip(actual, expected, strict=True):
        tolerance = 2e-5 if got.dtype == torch.float32 else 2e-2
        size = max(float(want.abs().max()), 1.0) if want.numel() else 1.0
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance * size)


def check(hidden: Tensor, head: Head, ids: Tensor, offsets: Sequence[int], top_k: int = 0) -> None:
    """Both entry points give the reference's statistics, loss and gradients."""
    stats = token_stats(hidden, head, ids, top_k=top_k, sum_squares=True)
    plain = plain_stats(hidden, head, ids, stats.top_ids)
    for field in dataclasses.fields(stats):
        got, want = getattr(stats, field.name), getattr(plain, field.name)
        if want is not None and want.is_floating_point():
            torch.testing.assert_close(got, want.float(), rtol=1e-5, atol=2e-5)

    def loss(first: int, _end: int, part: TokenStats) -> Tensor:
        return objective(part, offsets[first])

    fused = head_loss(hidden, head, ids, loss, offsets, top_k=top_k, sum_squares=True)
    torch.testing.assert_close(fused.double(), objective(plain), rtol=1e-4, atol=1e-4)
    expected = torch.autograd.grad(-0.5 * objective(plain), inputs(hidden, head))
    for value in (objective(stats), fused):
        assert_same_gradients(torch.autograd.grad(-0.5 * value, inputs(hidden, head)), expected)
