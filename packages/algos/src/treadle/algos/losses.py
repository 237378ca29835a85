"""Policy and value losses, as a term for each token."""

from typing import NamedTuple

import torch
from torch import Tensor

from treadle.algos.masking import masked


class Terms(NamedTuple):
    """`[rows, tokens]` each, and zero outside the mask."""

    loss: Tensor
    metrics: dict[str, Tensor]


def clipped_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    ratio_cap: float = 3.0,
) -> Terms:
    """PPO's clipped loss (Schulman et al. 2017) with the dual clip (Ye et al. 2020).

        L = max(-r * A, -clip(r, 1 - clip_low, 1 + clip_high) * A),   r = exp(logp - old_logp)

    Where `A < 0`, `r` is also capped at `ratio_cap`.

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    logp, old_logp, advantages = masked(mask, logp=logp, old_logp=old_logp, advantages=advantages)
    log_ratio = (logp - old_logp).clamp(-20, 20)
    ratio = log_ratio.exp()
    clipped = torch.where(
        advantages < 0, ratio.clamp(1 - clip_low, ratio_cap), ratio.clamp(max=1 + clip_high)
    )
    metrics = {
        "pg_clipfrac": (clipped - ratio) * advantages < 0,
        "pg_clipfrac_lower": (advantages < 0) & (ratio > ratio_cap),
        "ppo_kl": -log_ratio.detach(),
    }
    return Terms(-clipped * advantages, metrics)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, *, clip: float = 0.5
) -> Terms:
    """PPO's value loss, which gains nothing from moving a value by more than `clip`.

        L = max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2

    Args:
        values, old_values, returns, mask: `[rows, tokens]`.
    """
    values, old_values, returns = masked(mask, values=values, old_values=old_values, returns=returns)
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return Terms(plain.maximum(clipped) / 2, {"vf_clipfrac": clipped > plain, "vpred_mean": values.detach()})
