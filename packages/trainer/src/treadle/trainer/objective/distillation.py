"""On-policy distillation: the options, and a loss that stands alone or joins that of a reward."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from torch import Tensor

from treadle import algos
from treadle.protocol import Loss, option
from treadle.trainer.config import ValidationOptions, refuse_unused
from treadle.trainer.objective.checks import check_objective
from treadle.trainer.objective.objective import Objective

Result = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class DistillValidationOptions(ValidationOptions):
    """How responses are generated for data.val."""

    temperature: float | None = option(  # type: ignore[assignment]
        None, "null is rollout.temperature, the only one at which teacher_kl estimates the KL.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class DistillOptions:
    """What is learned from the teacher."""

    top_k: int | None = option(
        None,
        "Compare the teacher's likeliest tokens, this many; null compares the sampled one.",
        ge=1,
        le=1024,
    )
    estimator: Literal["k1+", "k2", "k3", "abs"] = option(
        "k1+", "Without top_k: how the student's KL to the teacher is estimated."
    )
    divergence: algos.Divergence = option("forward", "With top_k: forward is KL(teacher || student).")
    beta: float = option(0.5, "For jsd: the teacher's share of the mixture.", gt=0, lt=1)
    tail: algos.Tail = option("lump", "With top_k: what becomes of the other tokens.")
    floor: bool = option(False, "With tail=drop: a token whose loss falls below zero is not trained on.")
    clamp: float | None = option(None, "Bound each token's estimate of the KL to this, either way.", gt=0)
    coef: float = option(1.0, "The weight of this loss beside that of a reward.", gt=0)

    def check(self, config: Any) -> None:
        """`config` has the sections `distill`, `algorithm` and `correction`."""
        if self.top_k:
            refuse_unused(config, "distill", "with distill.top_k", "estimator")
        else:
            refuse_unused(config, "distill", "without distill.top_k", "divergence", "tail")
        if self.tail != "drop":
            refuse_unused(config, "distill", "without distill.tail=drop", "floor")
        if self.divergence != "jsd":
            refuse_unused(config, "distill", "without distill.divergence=jsd", "beta")
        if config.has_reward:
            check_objective(Objective.of(config), config)
            return
        unused = [key.name for key in fields(config.algorithm) if key.name != "aggregation"]
        if (config.algorithm.aggregation or "").endswith("norm"):
            unused.remove("length_norm")
        refuse_unused(config, "algorithm", "without a reward", *unused)
        refuse_unused(config, "correction", "without a reward")
        refuse_unused(config, "cluster", "without a critic", "critic_workers")
        refuse_unused(config, "distill", "without a reward", "coef")

    def figures(self) -> Loss:
        """It has the metrics of `as_loss`, and needs no weights."""
        outputs, read = ["logp", "entropy"], ["teacher_logp"]
        if self.top_k:
            outputs, read = [*outputs, "topk_logp"], [*read, "topk_ids", "teacher_topk_logp"]
        return Loss(functools.partial(_figures, self), tuple(outputs), tuple(read))

    def as_loss(self, task: Loss | None) -> Loss:
        """It reads a batch with the teachers' fields and `loss_weight`. `task` is the loss of a reward."""
        own = self.figures()
        both = replace(own, fields=(*own.fields, "loss_weight", "rollout_logp")), task or own
        return Loss(
            functools.partial(_loss, self, task),
            tuple(dict.fromkeys(name for loss in both for name in loss.outputs)),
            tuple(dict.fromkeys(name for loss in both for name in loss.fields)),
        )


def _terms(options: DistillOptions, given: Mapping[str, Tensor]) -> Result:
    """The loss and the metrics, each for every token."""
    mask = given["mask"]
    terms, metrics = algos.distillation_loss(
        given["logp"], given["teacher_logp"], mask, estimator=options.estimator
    )
    if options.top_k:
        taught = given["teacher_topk_logp"]
        own = given["topk_logp"].masked_fill(taught.isneginf(), -math.inf)
        terms, masses = algos.topk_distillation_loss(
            own, taught, mask, divergence=options.divergence, beta=options.beta, tail=options.tail
        )
        terms, metrics = terms.clamp(min=0) if options.floor else terms, metrics | masses
    if options.clamp and options.estimator == "k1+" and not options.top_k:
        # The estimate is a token's advantage here, so it is bounded and the token still has a gradient.
        ratio = metrics["teacher_kl"].detach()
        terms = terms * (options.clamp / ratio.abs()).clamp(max=1)
    elif options.clamp:
        terms = terms.clamp(-options.clamp, options.clamp)
    return terms, metrics | {"distill_loss": terms, "entropy": given["entropy"]}


def _figures(options: DistillOptions, given: Mapping[str, Tensor]) -> Result:
    return given["logp"].new_zeros(()), _terms(options, given)[1]


def _loss(options: DistillOptions, task: Loss | None, given: Mapping[str, Tensor]) -> Result:
    terms, metrics = _terms(options, given)
    if not options.top_k:  # the estimate is for tokens from these weights, and older ones may have sampled
        terms = terms * algos.importance_weights(given["logp"].detach(), given["rollout_logp"], given["mask"])
    loss = (terms * given["loss_weight"]).sum()
    if task is None:
        return loss, metrics
    rewarded, others = task.function(given)
    return rewarded + options.coef * loss, {**metrics, **others}
