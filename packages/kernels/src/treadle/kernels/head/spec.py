"""What the head takes and what it gives."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class VocabSplit:
    """A vocabulary split across ranks, which all make the same calls with the same ids and loss."""

    group: ProcessGroup
    first_id: int  # of this rank's rows of the weight
    vocab_size: int  # over all ranks


@dataclass(frozen=True)
class Head:
    """logits = softcap(scale * (hidden @ weight.T + bias)) / temperature; softcap(x) = c * tanh(x / c)."""

    weight: Tensor | None  # [vocab, hidden]; None when `hidden` already holds the raw logits
    bias: Tensor | None = None  # [vocab]
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    split: VocabSplit | None = None  # with it, `weight` and `bias` are this rank's part

    def __post_init__(self) -> None:
        for name in ("scale", "softcap", "temperature"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"The head's {name} must be positive and finite, not {value}.")


@dataclass(frozen=True)
class TokenStats:
    """Each token's distribution, in float32. All but `top_ids` are differentiable."""

    logp: Tensor  # shaped as the ids: [tokens] or [tokens, k]
    entropy: Tensor  # [tokens]
    top_ids: Tensor | None = None  # [tokens, top_k], likeliest first
    top_logp: Tensor | None = None  # [tokens, top_k]
    sum_squares: Tensor | None = None  # [tokens], the sum of squared probabilities
