"""What is learned from preferences: the options, the losses, and the pairs among scored responses."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from treadle import algos
from treadle.protocol import DataProto, Loss, UserError, option
from treadle.trainer.config import Config, refuse_unused

Result = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions:
    """What a policy learns from preferences."""

    loss: Literal["dpo", "ipo", "sppo"] = option(
        "dpo", "The loss. ipo takes the mean over a response's tokens."
    )
    beta: float = option(0.1, "The larger, the nearer the model stays to its reference.", gt=0)
    label_smoothing: float = option(
        0.0, "For dpo: the chance that a pair is the wrong way round.", ge=0, lt=0.5
    )

    def __post_init__(self) -> None:
        if self.label_smoothing and self.loss != "dpo":
            raise ValueError(f"label_smoothing has no effect with {self.loss}")

    def as_loss(self) -> Loss:
        """It reads a batch of `as_comparisons`, with `ref_logp` and `with_unit_weights`."""
        function, fields = functools.partial(_policy_loss, self), ("ref_logp", "unit_weight")
        if self.loss == "sppo":
            return Loss(function, ("logp",), (*fields, "win_rates"))
        return Loss(function, ("logp",), fields, unit=2)


@dataclass(frozen=True, kw_only=True)
class OnlinePreferenceOptions(PreferenceOptions):
    """What a policy learns from preferences among its own responses."""

    chosen: Literal["best", "answer"] = option(
        "best",
        "With rollout: what is preferred, the response with the best reward or the data's answer (SPIN).",
    )
    reference: Literal["step", "start"] = option(
        "step", "With rollout: the reference is the model as each step begins, or as the run did."
    )

    def check(self, config: Config) -> None:
        if config.agent.enabled:
            raise UserError("agent: preferences are between single responses. Use treadle ppo.")
        if self.reference == "step":
            refuse_unused(config, "reference", "with preference.reference=step")
            refuse_unused(config, "cluster", "with preference.reference=step", "reference_workers")
        refuse_unused(config, "cluster", "without a critic", "critic_workers")
        if self.chosen == "answer":
            refuse_unused(config, "rollout", "with preference.chosen=answer", "router_replay")
            if bool(config.data.val) != config.has_reward:
                raise UserError(
                    "reward.function: with preference.chosen=answer it only scores data.val. "
                    "Set both or neither."
                )
        elif not config.has_reward:
            raise UserError(
                "reward.function: name what ranks the responses, or set preference.chosen=answer."
            )
        elif config.rollout.n == 1:
            raise UserError("rollout.n: the responses to a prompt are compared, so it needs 2 or more.")


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    """What a reward model learns from pairs."""

    margin: float = option(0.0, "The lead that the chosen response should have.", ge=0)
    center_coef: float = option(0.0, "The weight of a loss that keeps scores near zero.", ge=0)

    def as_loss(self) -> Loss:
        return Loss(functools.partial(_ranking_loss, self), ("score",), ("unit_weight",), unit=2)


def as_comparisons(batch: DataProto, loss: Loss) -> DataProto:
    """Pairs of each group's best row and each worse one, or for a loss on single rows their `win_rates`.

    A batch without `scores` is made of pairs. Groups in which no row is better than another are left out.
    """
    scores = batch["scores"] if "scores" in batch else (torch.arange(len(batch)) + 1) % 2
    rows: list[int] = []
    rates: list[float] = []
    for group in torch.arange(len(batch)).split(
        batch["groups"].unique_consecutive(return_counts=True)[1].tolist()
    ):
        own = scores[group]
        worse = group[own < own.max()].tolist()
        if loss.unit == 2:
            rows += [row for other in worse for row in (int(group[own.argmax()]), other)]
        elif worse:  # a tie is half a win
            wins = (own[:, None] > own).sum(1) + ((own[:, None] == own).sum(1) - 1) / 2
            rows += group.tolist()
            rates += (wins / (len(group) - 1)).tolist()
    batch = batch[torch.tensor(rows, dtype=torch.long)]
    if rates:
        batch["win_rates"] = rates
    return batch


def with_unit_weights(part: DataProto, loss: Loss) -> DataProto:
    """Makes `loss` the mean over all units of `part`, however it is split."""
    part["unit_weight"] = torch.full((len(part),), loss.unit / len(part))
    return part


def _policy_loss(options: PreferenceOptions, given: Mapping[str, Tensor]) -> Result:
    inputs, beta = (given["logp"], given["ref_logp"], given["mask"]), options.beta
    match options.loss:
        case "dpo":
            return _mean(algos.dpo_loss(*inputs, beta=beta, label_smoothing=options.label_smoothing), given)
        case "ipo":
            return _mean(algos.ipo_loss(*inputs, beta=beta, average=True), given)
        case "sppo":
            return _mean(algos.sppo_loss(*inputs, given["win_rates"], eta=1 / beta), given)


def _ranking_loss(options: RankingOptions, given: Mapping[str, Tensor]) -> Result:
    scores = given["score"][:, 0]
    return _mean(
        algos.bradley_terry_loss(scores, margin=options.margin, center_coef=options.center_coef), given
    )


def _mean(terms: algos.Terms, given: Mapping[str, Tensor]) -> Result:
    weight = given["unit_weight"][0]
    return terms.loss.sum() * weight, {name: value.sum() * weight for name, value in terms.metrics.items()}
