"""Advantage estimators: how much better than expected each action turned out."""

import torch
from torch import Tensor

from treadle.algos.masking import masked


def grpo(rewards: Tensor, groups: Tensor, *, divide_by_std: bool = True, eps: float = 1e-6) -> Tensor:
    """GRPO (Shao et al. 2024): each reward against the others for the same prompt.

        A_i = (r_i - mean(r)) / (std(r) + eps)

    Equal rewards, and so a group of one, give exactly zero.

    Args:
        rewards: `[rows]`.
        groups: `[rows]`, equal for rows that answer the same prompt, in any order.
    """
    if rewards.dim() != 1 or groups.shape != rewards.shape:
        raise ValueError(f"rewards {tuple(rewards.shape)} and groups {tuple(groups.shape)} must be [rows]")
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)

    def over_group(values: Tensor, reduce: str) -> Tensor:
        return values.new_zeros(len(sizes)).scatter_reduce(0, group, values, reduce, include_self=False)[
            group
        ]

    # The mean of equal numbers is not exact, but that of their distances from the least is.
    shifted = rewards - over_group(rewards, "amin")
    centred = shifted - over_group(shifted, "mean")
    if not divide_by_std:
        return centred
    variance = over_group(centred.square(), "sum") / (sizes[group] - 1).clamp(min=1)
    return centred / (variance.sqrt() + eps)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, lam: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016). Returns advantages and returns.

        A_t = r_t + gamma * V_{t+1} - V_t + gamma * lam * A_{t+1}

    Time counts only the tokens under `mask`, so tool output between actions discounts nothing.

    Args:
        rewards, values, mask: `[rows, tokens]`. `values[t]` is of the state before token `t`.
    """
    rewards, values = masked(mask, rewards=rewards, values=values)
    mask = mask.bool()
    advantages = torch.zeros_like(values)
    ahead = values.new_zeros(len(values))  # V_{t+1} + lam * A_{t+1}
    for t in reversed(range(mask.shape[1])):
        advantages[:, t] = rewards[:, t] + gamma * ahead - values[:, t]
        ahead = torch.where(mask[:, t], values[:, t] + lam * advantages[:, t], ahead)
    advantages = advantages.where(mask, 0)
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor, *, eps: float = 1e-8) -> Tensor:
    """Shifts and scales `[rows, tokens]` values to mean 0 and variance 1 under `mask`."""
    (values,) = masked(mask, values=values)
    count = mask.bool().sum()
    centred = (values - values.sum() / count.clamp(min=1)).where(mask.bool(), 0)
    return centred * (centred.square().sum() / (count - 1).clamp(min=1) + eps).rsqrt()
