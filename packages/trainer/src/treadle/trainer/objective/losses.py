"""The actor's and the critic's losses, on the rows that an engine has in hand."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treadle import algos
from treadle.protocol import UserError
from treadle.trainer.objective import correction
from treadle.trainer.objective.advantages import over_tokens
from treadle.trainer.objective.options import AlgorithmOptions, CorrectionOptions
from treadle.trainer.objective.plugin import Plugin


def actor_loss(
    policy: Plugin, options: AlgorithmOptions, corrections: CorrectionOptions, fields: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy's term under `policy_weight` if there is one, and all else under `loss_weight`."""
    given = dict(fields)
    logp, mask = given["logp"], given["mask"]
    # An update with no pass before it is on-policy, or else compares the sampler with the live weights.
    measured = "old_logp" in given and corrections.mode == "decoupled"
    given.setdefault("old_logp", logp.detach())
    pair = given["old_logp"] if measured else logp.detach(), given["rollout_logp"], mask
    kept = correction.kept_tokens(corrections, *pair)
    if "is_weights" not in given:
        weights = correction.importance_weights(corrections, *pair)
        given["is_weights"] = mask.float() if weights is None else weights

    result = policy(given)
    terms, extras = result if isinstance(result, tuple) else (result, {})
    terms = over_tokens(terms, mask, f"{policy.key}: the loss of {policy.name}")
    if not terms.requires_grad:
        raise UserError(f"{policy.key}: the loss of {policy.name} has no gradient. Compute it from logp.")
    metrics = {
        name: over_tokens(value, mask, f"{policy.key}: {name}", scalar=True) for name, value in extras.items()
    }
    policy_weight = given.get("policy_weight", given["loss_weight"])
    loss = metrics["pg_loss"] = (terms * policy_weight * given["is_weights"] * kept).sum()

    weight = given["loss_weight"] * kept
    metrics["entropy"] = given["entropy"]
    if options.entropy_coef:
        loss = loss + options.entropy_coef * (algos.entropy_loss(given["entropy"], mask).loss * weight).sum()
    if options.kl_coef:
        metrics["kl_loss"] = (algos.kl(logp, given["ref_logp"], mask, options.kl_estimator) * weight).sum()
        loss = loss + options.kl_coef * metrics["kl_loss"]
    if not measured:
        metrics |= correction.token_mismatch(*pair)
        if corrections.weights:
            metrics["rollout_corr/rollout_is_mean"] = given["is_weights"]
        if corrections.reject:
            metrics["rollout_corr/rollout_rs_masked_fraction"] = torch.logical_not(kept)
    return loss, metrics


def critic_loss(clip: float, given: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    terms, metrics = algos.value_loss(
        given["value"], given["values"], given["returns"], given["mask"], clip=clip
    )
    loss = metrics["vf_loss"] = (terms * given["loss_weight"]).sum()
    return loss, metrics
