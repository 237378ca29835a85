"""Estimates of the KL divergence from the log-probs of sampled tokens."""

from typing import Literal

from torch import Tensor

from treadle.algos.masking import check_choice, masked

Estimator = Literal["k1", "abs", "k2", "k3", "k1+", "k3+"]


def bounded(log_ratio: Tensor) -> Tensor:
    """A log-ratio within +-20, whose exponential is finite even when squared in float32."""
    return log_ratio.clamp(-20, 20)


def k3(log_ratio: Tensor) -> Tensor:
    """`r - 1 - log r`: never negative, and accurate near `r = 1`."""
    log_ratio = bounded(log_ratio)
    return log_ratio.expm1() - log_ratio


def kl(logp: Tensor, ref_logp: Tensor, mask: Tensor, estimator: Estimator = "k3") -> Tensor:
    """KL(policy || reference) at each token (Schulman 2020, "Approximating KL divergence").

        k1 = d     abs = |d|     k2 = d^2 / 2     k3 = min(exp(-d) - 1 + d, 10),     d = logp - ref_logp

    On the policy's own samples k1 and k3 estimate the divergence, but only k2 estimates its gradient.
    `k1+` and `k3+` have the value of k1 and k3 and the gradient of k2.

    Args:
        logp, ref_logp, mask: `[rows, tokens]`.
    """
    check_choice(Estimator, estimator=estimator)
    mask, logp, ref_logp = masked(mask, logp=logp, ref_logp=ref_logp.detach())
    d = logp - ref_logp
    match estimator:
        case "k1" | "k1+":
            value = d
        case "abs":
            value = d.abs()
        case "k2":
            value = d.square() / 2
        case "k3" | "k3+":
            value = k3(-d).clamp(max=10)
    if estimator.endswith("+"):
        return value.detach() + d.detach() * (d - d.detach())
    return value
