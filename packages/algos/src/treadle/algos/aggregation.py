"""How the terms of single tokens add up to one loss."""

from typing import Literal, get_args

import torch
from torch import Tensor

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"]


def token_weights(mask: Tensor, aggregation: Aggregation = "token-mean") -> Tensor:
    """The weight of each token in the loss, from the `[rows, tokens]` mask of a whole optimizer batch.

    A row with no tokens is not counted, and a batch with none has all weights zero.
    """
    weights = mask.bool().to(torch.get_default_dtype())
    lengths = weights.sum(-1, keepdim=True)
    rows = lengths.count_nonzero().clamp(min=1)
    match aggregation:
        case "token-mean":
            return weights / lengths.sum().clamp(min=1)
        case "token-sum":
            return weights
        case "seq-mean-token-mean":
            return weights / (lengths.clamp(min=1) * rows)
        case "seq-mean-token-sum":
            return weights / rows
    raise ValueError(f"aggregation is {aggregation!r}, not one of {get_args(Aggregation)}")
