"""Applies `algos` to batches, as the config says."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle import algos
from treadle.protocol import DataProto, Loss
from treadle.trainer.config import AlgorithmOptions, CriticOptions


def with_advantages(batch: DataProto, options: AlgorithmOptions) -> DataProto:
    """Adds `advantage`, and for a critic `returns`."""
    actions = batch.where("loss_mask")
    mask = actions.mask()
    if options.advantage == "gae":
        last = torch.arange(mask.shape[1]) == actions.lengths[:, None] - 1
        rewards = last * batch["reward"][:, None]
        values = actions.padded("old_value")
        advantages, returns = algos.gae(rewards, mask, values, gamma=options.gamma, lam=options.lam)
        batch.set_padded("returns", returns, where="loss_mask")
    else:
        rewards = algos.last_token_rewards(batch["reward"], mask)
        advantages = algos.grpo(rewards, mask, batch["group"], divide_by_std=options.divide_by_std)
    batch.set_padded("advantage", advantages, where="loss_mask")
    return batch


def with_loss_weights(batch: DataProto, options: AlgorithmOptions) -> DataProto:
    """Adds `loss_weight`. `batch` is all that one optimizer step sees."""
    mask = batch.select("loss_mask").where("loss_mask").mask()
    batch.set_padded("loss_weight", algos.token_weights(mask, options.aggregation), where="loss_mask")
    return batch


def for_actor(batch: DataProto, options: AlgorithmOptions) -> DataProto:
    """Leaves out the rows that cannot move the actor. If that is all of them, one stays for the metrics."""
    if options.kl_coef:
        return batch
    moves = batch.padded("advantage").any(1)
    return batch[moves] if moves.any() else batch[:1]


def policy_loss(options: AlgorithmOptions, *, on_policy: bool) -> Loss:
    """With `on_policy` the weights are those that sampled the batch, so it needs no `old_logp`."""
    fields = ["advantage", "loss_weight", "rollout_logp"]
    fields += [] if on_policy else ["old_logp"]
    fields += ["ref_logp"] if options.kl_coef else []
    return Loss(functools.partial(_policy_loss, options), ("logp", "entropy"), tuple(fields))


def critic_loss(options: CriticOptions) -> Loss:
    return Loss(functools.partial(_critic_loss, options), ("value",), ("old_value", "returns", "loss_weight"))


def _policy_loss(options: AlgorithmOptions, given: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    logp, mask, weight = given["logp"], given["mask"], given["loss_weight"]
    old_logp = given.get("old_logp", logp.detach())
    terms, metrics = algos.clipped_loss(
        logp,
        old_logp,
        given["advantage"],
        mask,
        clip_low=options.clip_low,
        clip_high=options.clip_high,
        ratio_cap=options.ratio_cap,
    )
    loss = metrics["pg_loss"] = (terms * weight).sum()
    if options.kl_coef:
        metrics["kl_loss"] = (algos.kl(logp, given["ref_logp"], mask, options.kl_estimator) * weight).sum()
        loss = loss + options.kl_coef * metrics["kl_loss"]
    metrics["entropy"] = given["entropy"]
    metrics["training/rollout_probs_diff_mean"] = (old_logp.exp() - given["rollout_logp"].exp()).abs()
    return loss, metrics


def _critic_loss(options: CriticOptions, given: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    terms, metrics = algos.value_loss(
        given["value"], given["old_value"], given["returns"], given["mask"], clip=options.clip
    )
    loss = metrics["vf_loss"] = (terms * given["loss_weight"]).sum()
    return loss, metrics
