"""Advantages, losses and KL estimators for RL on language models, as pure functions.

Tensors are `[rows, tokens]` with a mask. A loss gives a term for each token, `token_weights` gives a
weight for each token of the whole batch, and `(term * weight).sum()` adds up over any split of it.
"""

from treadle.algos.advantages import gae, grpo, whiten
from treadle.algos.aggregation import Aggregation, token_weights
from treadle.algos.divergence import Estimator, kl
from treadle.algos.losses import Terms, clipped_loss, value_loss

__all__ = [
    "Aggregation",
    "Estimator",
    "Terms",
    "clipped_loss",
    "gae",
    "grpo",
    "kl",
    "token_weights",
    "value_loss",
    "whiten",
]
