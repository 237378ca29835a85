"""Policy, value and entropy losses, as a term for each token.

A term reads only its own row, so rows may be split in any way. The policy losses share these
arguments, all `[rows, tokens]`, and only `logp` gets a gradient:

    logp: the log-prob of each sampled token under the policy being trained.
    old_logp: the same under the policy that the update starts from; `logp` itself if on-policy.
    advantages: `A`.
    mask: non-zero for the tokens to train on.

`r = exp(logp - old_logp)` is the ratio, and `sg` stops the gradient. Metrics have verl's names:
`ppo_kl` is `-log r`, and `pg_clipfrac` is 1 for a token that the loss holds back.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from treadle.algos.aggregation import Aggregation, Terms, terms
from treadle.algos.divergence import bounded
from treadle.algos.masking import check_range, check_shape, masked, row_mean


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
    """PPO (Schulman et al. 2017, arXiv:1707.06347) with the dual clip (Ye et al. 2019, arXiv:1912.09729).

        L = max(-r * A, -clip(r, 1 - clip_low, 1 + clip_high) * A),    at most -ratio_cap * A if A < 0

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    if ratio_cap <= 1:
        raise ValueError(f"ratio_cap is {ratio_cap}, but must be over 1")
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    ratio = bounded(log_ratio).exp()
    ratio, clipped = clip_gain(ratio, advantages, 1 - clip_low, 1 + clip_high)
    capped = (advantages < 0) & (ratio > ratio_cap)
    loss = -ratio.masked_fill(capped, ratio_cap) * advantages
    return terms(loss, mask, pg_clipfrac=clipped, pg_clipfrac_lower=capped, ppo_kl=-log_ratio)


def reinforce_loss(logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor) -> Terms:
    """REINFORCE (Williams 1992), which is also the loss of GPG (Chu et al. 2025, arXiv:2504.02546).

        L = -A * logp

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`. Only the metric reads `old_logp`.
    """
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    return terms(-advantages * logp, mask, ppo_kl=-log_ratio)


def cispo_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Terms:
    """CISPO (MiniMax 2025, arXiv:2506.13585): clips the weight of a token, and never drops its gradient.

        L = -sg(clip(r, 1 - clip_low, 1 + clip_high)) * A * logp

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    ratio = bounded(log_ratio.detach()).exp()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return terms(-weight * advantages * logp, mask, pg_clipfrac=weight != ratio, ppo_kl=-log_ratio)


def gspo_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Terms:
    """GSPO (Zheng et al. 2025, arXiv:2507.18071): PPO's clip on one ratio for the whole row.

        L = max(-s * A, -clip(s, 1 - clip_low, 1 + clip_high) * A),    s = sg(exp(mean log r)) * p / sg(p)

    This is the paper's token form, in which advantages may differ along a row.

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    ratio = (row_mean(log_ratio.detach(), mask) + (logp - logp.detach())).clamp(max=10).exp()
    ratio, clipped = clip_gain(ratio, advantages, 1 - clip_low, 1 + clip_high)
    return terms(-ratio * advantages, mask, pg_clipfrac=clipped, ppo_kl=-log_ratio)


def geo_mean_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.4,
    clip_high: float = 0.4,
) -> Terms:
    """GMPO (Zhao et al. 2025, arXiv:2507.20673): the geometric mean of the clipped ratios of a row.

        L = -mean(A) * exp(mean(c)),    c = min(log r, clip_high) if A > 0, max(log r, -clip_low) if A < 0

    Every token of a row has the same term.

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    held, clipped = clip_gain(log_ratio, advantages, -clip_low, clip_high)
    ratio = bounded(row_mean(held.where(advantages != 0, 0), mask)).exp()
    return terms(-row_mean(advantages, mask) * ratio, mask, pg_clipfrac=clipped, ppo_kl=-log_ratio)


def sapo_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    tau_pos: float = 1.0,
    tau_neg: float = 1.05,
) -> Terms:
    """SAPO (Gao et al. 2025, arXiv:2511.20347): a smooth gate in place of the clip.

        L = -A * sigmoid(tau * (r - 1)) * 4 / tau,    tau = tau_pos if A > 0, else tau_neg

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    if min(tau_pos, tau_neg) <= 0:
        raise ValueError(f"tau_pos is {tau_pos} and tau_neg is {tau_neg}, but both must be positive")
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    tau = torch.full_like(log_ratio, tau_neg).masked_fill(advantages > 0, tau_pos)
    gate = (tau * bounded(log_ratio).expm1()).sigmoid() * 4 / tau
    return terms(-advantages * gate, mask, ppo_kl=-log_ratio)


def dro_loss(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor, *, beta: float = 0.05
) -> Terms:
    """Direct reward optimisation (Richemond et al. 2024, arXiv:2405.19107), token by token.

        L = -A * logp + beta * (log r)^2 / 2

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    return terms(-advantages * logp + beta * log_ratio.square() / 2, mask, ppo_kl=-log_ratio)


def dppo_tv_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    ratio_cap: float = 20.0,
) -> Terms:
    """DPPO (Qi et al. 2026, arXiv:2602.04879): a trust region on the probability, not on the ratio.

        L = -sg(min(r, ratio_cap)) * A * logp,    D = |p - p_old|

    A token is dropped once it has risen by `D > clip_high` with `A > 0`, or fallen by `D > clip_low`
    with `A < 0`.

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    moved = (logp.exp() - (logp - log_ratio).exp()).detach()
    _, dropped = clip_gain(moved, advantages, -clip_low, clip_high)
    return _dppo_terms(logp, log_ratio, advantages, mask, dropped, ratio_cap)


def dppo_kl_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.05,
    clip_high: float = 0.05,
    ratio_cap: float = 20.0,
) -> Terms:
    """DPPO (Qi et al. 2026, arXiv:2602.04879), as `dppo_tv_loss` but with the KL of "this token or not".

        D = p_old * log(p_old / p) + (1 - p_old) * log((1 - p_old) / (1 - p))

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    with torch.no_grad():
        rest, old_rest = logp.expm1().abs(), (logp - log_ratio).expm1().abs()
        divergence = old_rest * ((old_rest + 1e-8) / (rest + 1e-8)).log() - (1 - old_rest) * log_ratio
        _, dropped = clip_gain(divergence * log_ratio.sign(), advantages, -clip_low, clip_high)
    return _dppo_terms(logp, log_ratio, advantages, mask, dropped, ratio_cap)


def clip_cov_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    selected: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Terms:
    """Clip-Cov (Cui et al. 2025, arXiv:2505.22617): PPO without a few tokens that drain entropy.

        L = 0 if selected, else max(-r * A, -clip(r, 1 - clip_low, 1 + clip_high) * A)

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
        selected: `[rows, tokens]`, from `select_clip_cov`.
    """
    check_range(0, math.inf, clip_low=clip_low, clip_high=clip_high)
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    check_shape(mask.shape, "[rows, tokens]", selected=selected)
    ratio, _ = clip_gain(bounded(log_ratio).exp(), advantages, 1 - clip_low, 1 + clip_high)
    loss = (-ratio * advantages).masked_fill(selected.bool(), 0)
    return terms(loss, mask, pg_clipfrac=selected, ppo_kl=-log_ratio)


def kl_cov_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    selected: Tensor,
    *,
    kl_coef: float = 0.1,
) -> Terms:
    """KL-Cov (Cui et al. 2025, arXiv:2505.22617): no clip, but a penalty on the tokens that drain entropy.

        L = -r * A + kl_coef * |log r| * selected

    Args:
        logp, old_logp, advantages, mask: `[rows, tokens]`.
        selected: `[rows, tokens]`, from `select_kl_cov`.
    """
    mask, logp, log_ratio, advantages = _inputs(logp, old_logp, advantages, mask)
    check_shape(mask.shape, "[rows, tokens]", selected=selected)
    loss = -bounded(log_ratio).exp() * advantages + kl_coef * log_ratio.abs() * selected.bool()
    return terms(loss, mask, pg_clipfrac=selected, ppo_kl=-log_ratio)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, *, clip: float = 0.5
) -> Terms:
    """The critic's loss in PPO (Schulman et al. 2017), which gains nothing from a move of over `clip`.

        L = max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2

    Args:
        values, old_values, returns, mask: `[rows, tokens]`. Only `values` gets a gradient.
    """
    mask, values, old_values, returns = masked(
        mask, values=values, old_values=old_values.detach(), returns=returns.detach()
    )
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return terms(plain.maximum(clipped) / 2, mask, vf_clipfrac=clipped > plain, vpred_mean=values)


def entropy_loss(entropy: Tensor, mask: Tensor) -> Terms:
    """The entropy bonus (Mnih et al. 2016, arXiv:1602.01783), to add to a policy loss with a small weight.

        L = -H

    Args:
        entropy, mask: `[rows, tokens]`.
    """
    mask, entropy = masked(mask, entropy=entropy)
    return terms(-entropy, mask, entropy=entropy)


def clip_gain(change: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's one-sided clip: bounds a change only in the direction that its advantage favours.

    Returns the bounded change, and where the bound applies.
    """
    clipped = (advantages > 0) & (change > high) | (advantages < 0) & (change < low)
    return change.clamp(low, high).where(clipped, change), clipped


def _inputs(logp: Tensor, old_logp: Tensor, advantages: Tensor, mask: Tensor) -> list[Tensor]:
    """The boolean mask, `logp`, `log r` and the advantages, each zero outside the mask."""
    mask, logp, old_logp, advantages = masked(
        mask, logp=logp, old_logp=old_logp.detach(), advantages=advantages.detach()
    )
    return [mask, logp, logp - old_logp, advantages]


def _dppo_terms(
    logp: Tensor, log_ratio: Tensor, advantages: Tensor, mask: Tensor, dropped: Tensor, ratio_cap: float
) -> Terms:
    ratio = bounded(log_ratio.detach()).exp()
    loss = -ratio.clamp(max=ratio_cap).masked_fill(dropped, 0) * advantages * logp
    capped = (ratio > ratio_cap) & ~dropped
    return terms(loss, mask, pg_clipfrac=dropped, pg_clipfrac_lower=capped, ppo_kl=-log_ratio)


POLICY_LOSSES: dict[str, Callable[..., Terms]] = {
    "cispo": cispo_loss,
    "clip_cov": clip_cov_loss,
    "dppo_kl": dppo_kl_loss,
    "dppo_tv": dppo_tv_loss,
    "dro": dro_loss,
    "geo_mean": geo_mean_loss,
    "gpg": reinforce_loss,
    "gspo": gspo_loss,
    "kl_cov": kl_cov_loss,
    "sapo": sapo_loss,
    "vanilla": clipped_loss,
}

# For the losses whose paper fixes one.
DEFAULT_AGGREGATION: dict[str, Aggregation] = {
    "cispo": "token-mean",
    "geo_mean": "seq-mean-token-mean",
    "gpg": "token-mean",
    "gspo": "seq-mean-token-mean",
    "sapo": "seq-mean-token-mean",
}
