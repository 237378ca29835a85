"""Importance weights and rejection, as the config says."""

from typing import Any

from torch import Tensor

from treadle import algos
from treadle.trainer.objective.options import CorrectionOptions


def importance_weights(
    options: CorrectionOptions, logp: Tensor, rollout_logp: Tensor, mask: Tensor
) -> Tensor | None:
    if options.weights is None:
        return None
    return algos.importance_weights(
        logp,
        rollout_logp,
        mask,
        level=options.weights,
        cap=options.cap,
        keep_between=options.keep_between,
        normalize=options.normalize,
    )


def kept_tokens(options: CorrectionOptions, logp: Tensor, rollout_logp: Tensor, mask: Tensor) -> Tensor:
    kept = mask
    for rule, bound in options.reject.items():
        arguments: dict[str, Any] = {
            "rule": rule,
            "limit" if isinstance(bound, int | float) else "keep_between": bound,
        }
        kept = kept & algos.rejection_mask(logp, rollout_logp, mask, **arguments)
    return kept


def token_mismatch(logp: Tensor, rollout_logp: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Those of the mismatch's metrics that average over tokens, and so need no pass of their own."""
    return {
        "training/rollout_probs_diff_mean": (logp.exp() - rollout_logp.exp()).abs(),
        "rollout_corr/kl": rollout_logp - logp,
        "rollout_corr/k3_kl": algos.kl(rollout_logp, logp, mask, "k3"),
    }
