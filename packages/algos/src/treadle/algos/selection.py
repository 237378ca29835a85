"""Choices among the tokens of a batch.

Run one once, on everything that an optimizer step sees, and split its boolean `[rows, tokens]` result
along with the rows. A choice made in each micro-batch would depend on the split.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from treadle.algos.divergence import bounded
from treadle.algos.losses import clip_gain
from treadle.algos.masking import masked, mean


@torch.no_grad()
def select_clip_cov(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    generator: torch.Generator | None = None,
    *,
    fraction: float = 2e-4,
    cov_low: float = 1.0,
    cov_high: float = 5.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Tensor:
    """For Clip-Cov (Cui et al. 2025, arXiv:2505.22617): random tokens that PPO does not clip, and where

        cov_low < (A - mean(A)) * (logp - mean(logp)) < cov_high

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
        generator: on the same device as the tensors.
        fraction: of all tokens, the most to choose. It allows one at least.
        clip_low, clip_high: as given to `clip_cov_loss`.
    """
    mask, logp, old_logp, advantages = masked(mask, logp=logp, old_logp=old_logp, advantages=advantages)
    _, clipped = clip_gain(bounded(logp - old_logp).exp(), advantages, 1 - clip_low, 1 + clip_high)
    covariance = _covariance(logp, advantages, mask)
    eligible = mask & ~clipped & (cov_low < covariance) & (covariance < cov_high)
    draws = torch.randperm(int(eligible.sum()), generator=generator, device=mask.device)
    return eligible.masked_scatter(eligible, draws < _quota(mask, fraction))


@torch.no_grad()
def select_kl_cov(logp: Tensor, advantages: Tensor, mask: Tensor, *, fraction: float = 2e-4) -> Tensor:
    """For KL-Cov (Cui et al. 2025, arXiv:2505.22617): the tokens with the greatest

        (A - mean(A)) * (logp - mean(logp))

    Args:
        logp, advantages, mask: `[rows, tokens]`.
        fraction: of all tokens, how many to choose. It is one at least, and the earlier wins a tie.
    """
    mask, logp, advantages = masked(mask, logp=logp, advantages=advantages)
    order = _covariance(logp, advantages, mask)[mask].argsort(descending=True, stable=True)
    chosen = mask.new_zeros(len(order)).index_fill_(0, order[: _quota(mask, fraction)], True)
    return mask.masked_scatter(mask, chosen)


@torch.no_grad()
def select_top_entropy(entropy: Tensor, mask: Tensor, *, fraction: float = 0.2) -> Tensor:
    """The "forking" tokens (Wang et al. 2025, arXiv:2506.01939), to use as the mask of any policy loss.

        H >= the k-th greatest H,    k = max(1, floor(fraction * tokens))

    Args:
        entropy, mask: `[rows, tokens]`.
    """
    mask, entropy = masked(mask, entropy=entropy)
    quota = _quota(mask, fraction)
    return mask & (entropy >= entropy[mask].topk(quota, sorted=False).values.min()) if quota else mask.clone()


def _covariance(logp: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    return (advantages - mean(advantages, mask)) * (logp - mean(logp, mask))


def _quota(mask: Tensor, fraction: float) -> int:
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction is {fraction}, but must be over 0 and at most 1")
    tokens = int(mask.count_nonzero())
    return min(max(int(fraction * tokens), 1), tokens)


SELECTIONS: dict[str, Callable[..., Tensor]] = {"clip_cov": select_clip_cov, "kl_cov": select_kl_cov}
