"""Estimates of the KL divergence from the log-probs of sampled tokens."""

from typing import Literal, get_args

from torch import Tensor

from treadle.algos.masking import masked

Estimator = Literal["k1", "k2", "k3"]


def kl(logp: Tensor, ref_logp: Tensor, mask: Tensor, estimator: Estimator = "k3") -> Tensor:
    """KL(policy || reference) at each token (Schulman 2020). With `d = logp - ref_logp`:

        k1 = d        k2 = d^2 / 2        k3 = exp(-d) - 1 + d, at most 10

    Args:
        logp, ref_logp, mask: `[rows, tokens]`.
    """
    logp, ref_logp = masked(mask, logp=logp, ref_logp=ref_logp)
    d = logp - ref_logp
    match estimator:
        case "k1":
            return d
        case "k2":
            return d.square() / 2
        case "k3":
            d = d.clamp(-20, 20)
            return ((-d).expm1() + d).clamp(max=10)
    raise ValueError(f"estimator is {estimator!r}, not one of {get_args(Estimator)}")
