"""The two passes over rows of logits, in plain PyTorch. The C++ and Triton kernels mirror this file.

A *score* is a raw product after the bias and the cap's tanh, and a logit is `gain * score`. Subtracting
a row's highest score before the gain is applied loses no digits, however large the logits are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Stands in for minus infinity (a masked logit), which times a probability of zero would give NaN.
LOWEST = -1e30


class Scaling(NamedTuple):
    """score = tanh(squash * (raw + bias)), or just raw + bias when `squash` is zero."""

    squash: float
    gain: float


def score(raw: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    """Float32 scores, shaped as `raw`."""
    biased = raw.float() if bias is None else raw.float() + bias
    return torch.tanh(biased * scaling.squash) if scaling.squash else biased


def moments(raw: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    """`[rows, 4]`: the peak score, and the sums of e^d, d e^d and e^2d for d = gain * (score - peak)."""
    scores = score(raw, bias, scaling)
    peak = scores.amax(1).clamp(min=LOWEST)
    gap = ((scores - peak[:, None]) * scaling.gain).clamp_(min=LOWEST)
    mass = gap.exp()
    return torch.stack([peak, mass.sum(1), (mass * gap).sum(1), mass.square().sum(1)], 1)


def merge(parts: Tensor, scaling: Scaling) -> Tensor:
    """The `moments` of whole rows from those of their pieces, `[pieces, rows, 4]`."""
    peaks, mass, weighted, squares = parts.unbind(2)
    peak = peaks.amax(0)
    gap = ((peaks - peak) * scaling.gain).clamp_(min=LOWEST)
    share = gap.exp()
    sums = (share * mass, share * weighted + share * gap * mass, share.square() * squares)
    return torch.stack([peak, *(term.sum(0) for term in sums)], 1)


def gradient(scores: Tensor, scaling: Scaling, terms: Tensor, direct: Tensor | float = 0.0) -> Tensor:
    """The gradient of the raw products, where that of a logit is `direct + p * (a + b log p + c p)`.

    Args:
        terms: `[rows, 5]`: the peak score, the log of the sum of e^d, then a, b and c.
    """
    peak, log_mass, a, b, c = terms[:, :, None].unbind(1)
    logp = ((scores - peak) * scaling.gain - log_mass).clamp_(min=LOWEST)
    p = logp.exp()
    grad = (direct + p * (a + c * p) + p * logp * b) * scaling.gain
    return grad * scaling.squash * (1 - scores.square()) if scaling.squash else grad


def to_gradient(raw: Tensor, bias: Tensor | None, scaling: Scaling, terms: Tensor) -> None:
    """Overwrites `raw` with its `gradient`."""
    raw.copy_(gradient(score(raw, bias, scaling), scaling, terms))
