"""From the scores of a step to the advantage of each token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle import algos
from treadle.protocol import DataProto, Metrics, UserError
from treadle.trainer.metrics import spread
from treadle.trainer.objective import correction
from treadle.trainer.objective.options import AlgorithmOptions, CorrectionOptions
from treadle.trainer.objective.plugin import Plugin

# What an advantage or a loss may name.
INPUTS = (
    *("mask", "rewards", "turns", "turn_rewards", "values", "is_weights"),  # [rows, tokens]
    *("old_logp", "ref_logp", "rollout_logp", "entropy", "sum_prob_squared"),  # [rows, tokens]
    *("scores", "greedy_scores", "groups", "episodes"),  # [rows]
)


class Advantages:
    """Penalises the scores, spreads them over tokens, and calls the estimator."""

    def __init__(self, options: AlgorithmOptions, corrections: CorrectionOptions, max_tokens: int) -> None:
        self._options = options
        self._corrections = corrections
        self._max_tokens = max_tokens
        self.reward_kl_coef = options.reward_kl_coef
        offered = (*INPUTS, "reward_components", "generator")
        self.estimator = Plugin(
            "algorithm.advantage", options.advantage, algos.ADVANTAGES, options.advantage_options, offered
        )

    def __call__(self, batch: DataProto, generator: torch.Generator) -> tuple[DataProto, Metrics]:
        """Adds `rewards` and `advantages`, and `returns` if the batch has a critic's `values`."""
        given = batch.where("loss_mask").as_padded()
        given["generator"], mask = generator, given["mask"]
        metrics: Metrics = {}
        if "reward_components" in given:
            given["reward_components"] = given["reward_components"].T
        if "logp" in given and self._corrections.mode == "decoupled":
            metrics |= self._compare_with_sampler(given)
        elif "is_weights" in self.estimator.inputs:
            given["is_weights"] = mask.float()
        sizes = batch["episodes"].unique_consecutive(return_counts=True)[1]  # the rows of each episode
        given["scores"] = batch["scores"] = self._penalised(given["scores"], mask, sizes)
        given["rewards"] = algos.last_token_rewards(given["scores"], mask)
        if self._options.reward_kl_coef:
            metrics |= self._charge_kl(given)
        metrics |= self._estimate(given)

        for name in ("rewards", "advantages", "returns", "is_weights"):
            if name in given:
                batch.set_padded(name, given[name].float(), where="loss_mask")
        metrics |= spread("critic/rewards", _totals(given["rewards"].sum(1), sizes).numpy())
        for name in ("advantages", "returns", "values"):
            if name in given:
                metrics |= spread(f"critic/{name}", given[name].numpy()[mask.numpy()])
        if method := self._options.resample:
            power = self._options.resample_power
            drawn = algos.pf_ppo_resample(
                _totals(given["scores"], sizes), generator, method=method, power=power
            )
            rows = torch.arange(len(batch)).split(sizes.tolist())
            batch = batch[torch.cat([rows[episode] for episode in drawn.tolist()])]
            batch["episodes"] = torch.repeat_interleave(sizes[drawn])  # each draw counts in the loss
        return batch, metrics

    def _compare_with_sampler(self, given: dict[str, Any]) -> Metrics:
        pair = given["logp"], given["rollout_logp"], given["mask"]
        weights = correction.importance_weights(self._corrections, *pair)
        kept = correction.kept_tokens(self._corrections, *pair) if self._corrections.reject else None
        given["is_weights"] = given["mask"].float() if weights is None else weights
        difference = correction.token_mismatch(*pair)["training/rollout_probs_diff_mean"][given["mask"]]
        metrics = algos.mismatch(*pair, weights, kept) | {
            "training/rollout_probs_diff_mean": difference.mean()
        }
        return {name: float(value) for name, value in metrics.items()}

    def _penalised(self, scores: Tensor, mask: Tensor, sizes: Tensor) -> Tensor:
        if buffer := self._options.overlong_buffer:
            factor = self._options.overlong_factor
            penalties = algos.overlong_penalty(
                _totals(mask.sum(1), sizes), max_tokens=self._max_tokens, buffer=buffer, factor=factor
            )
            return scores.index_add(0, sizes.cumsum(0) - 1, penalties.to(scores.dtype))
        return scores

    def _charge_kl(self, given: dict[str, Any]) -> Metrics:
        options, coef = self._options, self.reward_kl_coef
        tensors = (given[name] for name in ("rewards", "old_logp", "ref_logp", "mask"))
        given["rewards"], kl = algos.kl_in_reward(
            *tensors, kl_coef=coef, estimator=options.reward_kl_estimator
        )
        if target := options.reward_kl_target:
            rows, horizon = len(given["mask"]), options.reward_kl_horizon
            self.reward_kl_coef = algos.adapt_kl_coef(coef, float(kl), rows, target=target, horizon=horizon)
        return {"actor/reward_kl_penalty": float(kl), "actor/reward_kl_penalty_coeff": coef}

    def _estimate(self, given: dict[str, Any]) -> Metrics:
        """The estimator gives advantages, then optionally a critic's targets, then optionally metrics."""
        mask = given["mask"]
        result = self.estimator(given)
        tensors = list(result) if isinstance(result, tuple) else [result]
        metrics = tensors.pop() if isinstance(tensors[-1], Mapping) else {}
        for name, tensor in zip(("advantages", "returns"), tensors or [None], strict=False):
            given[name] = over_tokens(
                tensor, mask, f"{self.estimator.key}: the {name} of {self.estimator.name}"
            )
            if not given[name].isfinite().all():
                raise UserError(
                    f"{self.estimator.key}: the {name} of {self.estimator.name} are not all finite."
                )
        if "values" in given and "returns" not in given:
            given["returns"] = algos.gae(given["rewards"], mask, given["values"])[1]
        means = {
            name: over_tokens(value, mask, name, scalar=True)[mask].mean() for name, value in metrics.items()
        }
        return {name if "/" in name else f"advantage/{name}": float(mean) for name, mean in means.items()}


def _totals(values: Tensor, sizes: Tensor) -> Tensor:
    """Adds up `[rows]` values over each episode, whose rows are neighbours."""
    return values.new_zeros(len(sizes)).index_add_(0, torch.repeat_interleave(sizes), values)


def over_tokens(value: Any, mask: Tensor, what: str, *, scalar: bool = False) -> Tensor:
    """What a user's function returned, as `[rows, tokens]` floats that are zero outside the mask."""
    if scalar and isinstance(value, int | float):
        value = torch.tensor(value, device=mask.device)
    shapes = (mask.shape, mask.shape[:1], (len(mask), 1), *[()] * scalar)
    if not isinstance(value, Tensor) or value.shape not in shapes:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise UserError(f"{what} must be a tensor of [rows] or [rows, tokens], not {found}.")
    return torch.where(mask, (value[:, None] if value.dim() == 1 else value).float(), 0)
