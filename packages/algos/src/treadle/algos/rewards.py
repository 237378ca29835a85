"""What happens to rewards, and to the rows that earn them, before advantages are taken.

`scores` are `[rows]`, one number for each row; `rewards` are `[rows, tokens]`.
"""

from typing import Literal

import torch
from torch import Tensor

from treadle.algos.divergence import Estimator, kl
from treadle.algos.grouping import Groups
from treadle.algos.masking import check_choice, check_layout, check_shape, masked, mean, precise, row_mean

Resampling = Literal["pow", "max_min", "max_random"]


def last_token_rewards(scores: Tensor, mask: Tensor) -> Tensor:
    """`[rows, tokens]` rewards with each row's score on its last action, whatever tool output follows.

    Args:
        scores: `[rows]`.
        mask: `[rows, tokens]`.
    """
    (mask,) = masked(mask)
    check_shape(mask.shape[:1], "[rows]", scores=scores)
    steps = mask.cumsum(1, dtype=torch.int32)
    return precise(scores)[:, None].where(mask & (steps == steps[:, -1:]), 0)


@torch.no_grad()
def kl_in_reward(
    rewards: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    mask: Tensor,
    *,
    kl_coef: float = 1e-3,
    estimator: Estimator = "k1",
) -> tuple[Tensor, Tensor]:
    """Charges each token for its divergence from the reference (Ziegler et al. 2019, arXiv:1909.08593).

        r' = r - kl_coef * KL

    Args:
        rewards, old_logp, ref_logp, mask: `[rows, tokens]`.

    Returns:
        The new rewards, and for `adapt_kl_coef` the mean over rows of their mean KL.
    """
    mask, rewards, old_logp = masked(mask, rewards=rewards, old_logp=old_logp)
    divergence = kl(old_logp, ref_logp, mask, estimator)
    return rewards - kl_coef * divergence, mean(row_mean(divergence, mask), mask.any(1, keepdim=True))


def adapt_kl_coef(
    kl_coef: float, observed_kl: float, rows: int, *, target: float = 0.1, horizon: int = 10_000
) -> float:
    """The next KL coefficient, after a batch of `rows` (Ziegler et al. 2019, arXiv:1909.08593).

        kl_coef' = kl_coef * (1 + clip(observed_kl / target - 1, -0.2, 0.2) * rows / horizon)

    A batch counts as `horizon` rows at most, so the coefficient stays positive.
    """
    if target <= 0 or horizon <= 0:
        raise ValueError(f"target is {target} and horizon is {horizon}, but both must be positive")
    error = min(max(observed_kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * min(rows / horizon, 1))


def overlong_penalty(
    lengths: Tensor, *, max_tokens: int = 20_480, buffer: int = 4_096, factor: float = 1.0
) -> Tensor:
    """DAPO's soft length penalty (Yu et al. 2025, arXiv:2503.14476), to add to the scores.

        P = -factor * clip((length - (max_tokens - buffer)) / buffer, 0, 1)

    Args:
        lengths: `[rows]`, the tokens in each response.
    """
    check_layout("[rows]", lengths=lengths)
    if not 0 < buffer <= max_tokens:
        raise ValueError(f"buffer is {buffer}, but must be from 1 to max_tokens ({max_tokens})")
    return factor * ((max_tokens - buffer - precise(lengths)) / buffer).clamp(-1, 0)


def group_filter(scores: Tensor, groups: Tensor, episodes: Tensor | None = None) -> Tensor:
    """DAPO's dynamic sampling (Yu et al. 2025, arXiv:2503.14476): whether to keep each row.

        keep = max(R) > min(R) over the row's group

    Args:
        scores, groups, episodes: `[rows]`. Scores add up over the rows of an episode.
    """
    check_layout("[rows]", scores=scores)
    group = Groups(groups, episodes, torch.ones_like(scores, dtype=torch.bool))
    totals = group.total(precise(scores))
    return (group.max(totals) > -group.max(-totals))[group.episode]


@torch.no_grad()
def pf_ppo_resample(
    scores: Tensor,
    generator: torch.Generator | None = None,
    *,
    method: Resampling = "pow",
    power: float = 2.0,
) -> Tensor:
    """PF-PPO (Zhang et al. 2024, arXiv:2409.06957): favours rows whose reward is the most reliable.

    Gives `[rows]` indices of rows, drawn with replacement and in proportion to

        pow: |R|^power      max_min: 1 if best or worst, else 0      max_random: 4 if best, else 1

    Args:
        scores: `[rows]`.
        generator: on the same device as `scores`.
    """
    check_layout("[rows]", scores=scores)
    check_choice(Resampling, method=method)
    if not len(scores):
        return scores.long()
    scores = precise(scores)
    best, worst = scores == scores.max(), scores == scores.min()
    match method:
        case "pow":
            weights = scores.abs() ** power + 1e-8  # All zeros draw evenly.
        case "max_min":
            weights = (best | worst).float()
        case "max_random":
            weights = 1.0 + 3.0 * best
    return torch.multinomial(weights, len(scores), replacement=True, generator=generator)
