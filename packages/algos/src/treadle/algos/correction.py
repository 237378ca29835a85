"""Corrections for a sampler whose probabilities differ from the engine's, through precision or lag.

`old_logp` is the engine's log-prob of each sampled token and `rollout_logp` the sampler's, and
`w = exp(old_logp - rollout_logp)`. See Yao et al. 2025, "Your efficient RL framework secretly brings you
off-policy RL training", and Liu et al. 2025, "When speed kills stability".
"""

import math
from typing import Literal

import torch
from torch import Tensor

from treadle.algos.divergence import bounded, k3
from treadle.algos.masking import check_choice, masked, mean, row_mean

Level = Literal["token", "sequence"]
RejectionRule = Literal[
    "token_k1",
    "token_k2",
    "token_k3",
    "seq_sum_k1",
    "seq_sum_k2",
    "seq_sum_k3",
    "seq_mean_k1",
    "seq_mean_k2",
    "seq_mean_k3",
    "seq_max_k2",
    "seq_max_k3",
]


@torch.no_grad()
def importance_weights(
    old_logp: Tensor,
    rollout_logp: Tensor,
    mask: Tensor,
    *,
    level: Level = "token",
    cap: float = 2.0,
    keep_between: tuple[float, float] | None = None,
    normalize: bool = False,
) -> Tensor:
    """Truncated importance weights (Ionides 2008), by which to multiply the terms of a policy loss.

        min(w, cap),    or with keep_between = (low, high):  w if low <= w <= high, else 0

    Args:
        old_logp, rollout_logp, mask: `[rows, tokens]`.
        level: with `sequence`, each token has the product of its row's `w`.
        keep_between: takes the place of `cap`.
        normalize: scales the weights to a mean of 1 over the tokens, or the rows, of the whole batch.
    """
    check_choice(Level, level=level)
    if cap <= 0:
        raise ValueError(f"cap is {cap}, but must be positive")
    mask, old_logp, rollout_logp = masked(mask, old_logp=old_logp, rollout_logp=rollout_logp)
    log_ratio, counted = old_logp - rollout_logp, mask
    if level == "sequence":
        log_ratio, counted = log_ratio.sum(1, keepdim=True), mask.any(1, keepdim=True)
    weights = bounded(log_ratio).exp()
    if keep_between is None:
        weights = weights.clamp(max=cap)
    else:
        weights = weights.where(_within(bounded(log_ratio), keep_between), 0)
    if normalize:
        scale = mean(weights, counted)
        weights = weights / scale.where(scale > 1e-8, 1)
    return weights.where(mask, 0)


@torch.no_grad()
def rejection_mask(
    old_logp: Tensor,
    rollout_logp: Tensor,
    mask: Tensor,
    *,
    rule: RejectionRule = "token_k1",
    keep_between: tuple[float, float] | None = None,
    limit: float | None = None,
) -> Tensor:
    """The boolean mask of what is kept, once tokens or rows that the two disagree on are rejected.

        k1 = -log w        k2 = (log w)^2 / 2        k3 = w - 1 - log w

    Args:
        old_logp, rollout_logp, mask: `[rows, tokens]`.
        rule: judges each `token` by its statistic, or each row by the sum, mean or maximum of them.
        keep_between: for k1 rules, the bounds on `exp(k1)`: the sampler's probability over the engine's.
        limit: for k2 and k3 rules, the most that is kept.
    """
    check_choice(RejectionRule, rule=rule)
    scope, _, estimator = rule.rpartition("_")
    mask, old_logp, rollout_logp = masked(mask, old_logp=old_logp, rollout_logp=rollout_logp)
    log_ratio = bounded(old_logp - rollout_logp)
    match estimator:
        case "k1":
            statistic = -log_ratio
        case "k2":
            statistic = log_ratio.square() / 2
        case _:
            statistic = k3(log_ratio)
    if scope == "seq_sum":
        statistic = statistic.sum(1, keepdim=True)
    elif scope == "seq_mean":
        statistic = row_mean(statistic, mask)

    if estimator == "k1":
        if keep_between is None or limit is not None:
            raise ValueError(f"the rule {rule} needs keep_between, and takes no limit")
        return mask & _within(statistic, keep_between)
    if limit is None or limit <= 0 or keep_between is not None:
        raise ValueError(f"the rule {rule} needs a positive limit, and takes no keep_between")
    kept = statistic <= limit
    return mask & (kept.all(1, keepdim=True) if scope == "seq_max" else kept)


@torch.no_grad()
def mismatch(
    old_logp: Tensor,
    rollout_logp: Tensor,
    mask: Tensor,
    is_weights: Tensor | None = None,
    kept: Tensor | None = None,
) -> dict[str, Tensor]:
    """Scalar metrics of how far the sampler is from the engine, under verl's `rollout_corr/` names.

        kl = mean(-log w)        k3_kl = mean(w - 1 - log w)        chi2 = mean(w^2) - 1

    Perplexities are taken for each row, then averaged over the rows that have tokens.

    Args:
        old_logp, rollout_logp, mask: `[rows, tokens]`, of the whole batch.
        is_weights: `[rows, tokens]`, from `importance_weights`. It adds the `rollout_is_` metrics.
        kept: `[rows, tokens]`, from `rejection_mask`. It adds the `rollout_rs_` metrics.
    """
    mask, old_logp, rollout_logp = masked(mask, old_logp=old_logp, rollout_logp=rollout_logp)
    rows = mask.any(1, keepdim=True)
    log_ratio = old_logp - rollout_logp
    training, rollout = -row_mean(old_logp, mask), -row_mean(rollout_logp, mask)  # Log-perplexities.
    gap = training - rollout
    metrics = {
        "kl": mean(-log_ratio, mask),
        "k3_kl": mean(k3(log_ratio), mask),
        "chi2_token": mean((2 * bounded(log_ratio)).expm1(), mask),
        "chi2_seq": mean((2 * bounded(log_ratio.sum(1, keepdim=True))).expm1(), rows),
        "training_ppl": mean(training.exp(), rows),
        "training_log_ppl": mean(training, rows),
        "rollout_ppl": mean(rollout.exp(), rows),
        "rollout_log_ppl": mean(rollout, rows),
        "ppl_ratio": mean(gap.exp(), rows),
        "log_ppl_diff": mean(gap, rows),
        "log_ppl_abs_diff": mean(gap.abs(), rows),
        "log_ppl_diff_max": _max(gap, rows),
        "log_ppl_diff_min": -_max(-gap, rows),
    }
    if is_weights is not None:
        _, weights = masked(mask, is_weights=is_weights)
        average, power = mean(weights, mask), mean(weights.square(), mask)
        metrics["rollout_is_mean"] = average
        metrics["rollout_is_std"] = mean((weights - average).square(), mask).sqrt()
        metrics["rollout_is_max"] = _max(weights, mask)
        metrics["rollout_is_min"] = -_max(-weights, mask)
        metrics["rollout_is_eff_sample_size"] = average.square() / power.where(power > 0, 1)
    if kept is not None:
        rejected = mask & (masked(mask, kept=kept)[1] == 0)
        metrics["rollout_rs_masked_fraction"] = mean(rejected, mask)
        metrics["rollout_rs_seq_masked_fraction"] = mean(rejected.any(1, keepdim=True), rows)
    return {f"rollout_corr/{name}": value for name, value in metrics.items()}


def _within(log_ratio: Tensor, keep_between: tuple[float, float]) -> Tensor:
    if len(keep_between) != 2 or not 0 < keep_between[0] <= keep_between[1]:
        raise ValueError(f"keep_between is {keep_between}, but must be (low, high) with 0 < low <= high")
    low, high = map(math.log, keep_between)
    return (low <= log_ratio) & (log_ratio <= high)


def _max(values: Tensor, mask: Tensor) -> Tensor:
    chosen = values[mask]
    return chosen.max() if len(chosen) else values.new_zeros(())
