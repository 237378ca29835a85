"""How the terms of single tokens add up to one loss."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from treadle.algos.grouping import number_episodes
from treadle.algos.masking import check_choice, masked

Aggregation = Literal[
    "token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]


class Terms(NamedTuple):
    """A loss and its metrics before any averaging: `[rows, tokens]` each, unless the loss says otherwise."""

    loss: Tensor
    metrics: dict[str, Tensor]


def terms(loss: Tensor, mask: Tensor, **metrics: Tensor) -> Terms:
    """`Terms` that are zero outside a boolean mask, with metrics in the loss's type and without gradients."""
    metrics = {name: metric.detach().to(loss.dtype).where(mask, 0) for name, metric in metrics.items()}
    return Terms(loss.where(mask, 0), metrics)


def token_weights(
    mask: Tensor,
    aggregation: Aggregation = "token-mean",
    *,
    length_norm: float | None = None,
    episodes: Tensor | None = None,
) -> Tensor:
    """The weight of each token, so that `(loss * weights).sum()` adds up over any split of the rows.

        token-mean               1 / tokens in the batch         DAPO
        token-sum                1
        seq-mean-token-mean      1 / (rows * tokens in the row)  GRPO
        seq-mean-token-sum       1 / rows
        seq-mean-token-sum-norm  1 / (rows * length_norm)        Dr. GRPO

    A row with no tokens is not counted, and a batch with none has all weights zero.

    Args:
        mask: `[rows, tokens]`, of everything that one optimizer step sees.
        length_norm: a constant, usually the most tokens that a response may have.
        episodes: `[rows]`, equal for rows that make up one episode. They count as one long row.
    """
    check_choice(Aggregation, aggregation=aggregation)
    (mask,) = masked(mask)
    weights = mask.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
    episode, count = number_episodes(episodes, len(mask), mask.device)
    lengths = episode.new_zeros(count).index_add_(0, episode, mask.sum(1))
    rows = lengths.count_nonzero().clamp(min=1)
    match aggregation:
        case "token-mean":
            return weights / lengths.sum().clamp(min=1)
        case "token-sum":
            return weights
        case "seq-mean-token-mean":
            return weights / (rows * lengths[episode, None].clamp(min=1))
        case "seq-mean-token-sum":
            return weights / rows
        case "seq-mean-token-sum-norm":
            if length_norm is None or length_norm <= 0:
                raise ValueError(f"length_norm is {length_norm}, but {aggregation} needs a positive one")
            return weights / (rows * length_norm)
