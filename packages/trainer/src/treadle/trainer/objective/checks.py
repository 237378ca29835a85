"""Refuses the combinations that make no sense, before anything loads."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from treadle.protocol import UserError
from treadle.trainer.config import refuse_unused
from treadle.trainer.objective import correction
from treadle.trainer.objective.objective import Objective

# Keys of `algorithm` that switch something on, and those that only tune it.
_DEPENDENTS = {
    "kl_coef": ["kl_estimator"],
    "reward_kl_coef": ["reward_kl_estimator", "reward_kl_target"],
    "reward_kl_target": ["reward_kl_horizon"],
    "filter_groups": ["filter_rounds"],
    "overlong_buffer": ["overlong_factor"],
}


def check_objective(objective: Objective, config: Any) -> None:
    """`config` has the sections `rollout`, `algorithm`, `correction`, and maybe `critic` and `reference`."""
    algorithm, estimator, corrections = (
        config.algorithm,
        objective.advantages.estimator,
        objective.corrections,
    )
    _refuse_unused(objective, config)
    if config.rollout.n == 1 and (
        (estimator.builtin and "groups" in estimator.inputs) or algorithm.filter_groups
    ):
        who = "algorithm.filter_groups" if algorithm.filter_groups else estimator.name
        raise UserError(f"rollout.n: {who} compares the responses to a prompt, so it needs 2 or more.")
    if "reward_components" in estimator.inputs and not algorithm.reward_parts:
        raise UserError(f"algorithm.reward_parts: {estimator.name} needs the names of the reward's parts.")
    if (algorithm.overlong_buffer or 0) > config.rollout.max_tokens:
        raise UserError("algorithm.overlong_buffer: this cannot be over rollout.max_tokens.")
    check_warmup(config)
    if corrections.mode == "bypass" and corrections.weights and objective.policy.name != "gpg":
        raise UserError(
            "correction.weights: with bypass, the loss's own ratio is that weight already. "
            "Use algorithm.loss=gpg, or correction.mode=decoupled."
        )
    if corrections.mode == "bypass" and corrections.normalize:
        raise UserError("correction.normalize: with bypass, the weights are not known before the update.")
    _rehearse(objective, len(algorithm.reward_parts))


def check_warmup(config: Any, prompts: float = math.inf) -> None:
    """Once the data is read, its `prompts` and data.epochs limit the steps too."""
    steps = min(config.run.steps or math.inf, config.epochs * prompts / config.run.prompts_per_step)
    if config.algorithm.critic_warmup >= steps:
        raise UserError(
            f"algorithm.critic_warmup: this leaves the actor none of the run's {math.ceil(steps)} steps."
        )


def _refuse_unused(objective: Objective, config: Any) -> None:
    algorithm, estimator = config.algorithm, objective.advantages.estimator
    for role, needed in {"critic": objective.needs_critic, "reference": objective.needs_reference}.items():
        if needed and not hasattr(config, role):
            cause = "an advantage such as gae" if role == "critic" else "a KL term such as kl_coef"
            raise UserError(f"algorithm: {cause} needs a {role}, and `treadle {config.command}` has none.")
    if not objective.needs_critic:
        if hasattr(config, "critic"):
            refuse_unused(config, "critic", "without a critic, which gae brings")
        refuse_unused(config, "algorithm", "without a critic, which gae brings", "critic_warmup")
        refuse_unused(config, "cluster", "without a critic, which gae brings", "critic_workers")
    if not objective.needs_reference and hasattr(config, "reference"):
        refuse_unused(config, "reference", "without a KL term")
        refuse_unused(config, "cluster", "without a KL term", "reference_workers")
    for name, dependents in _DEPENDENTS.items():
        if not getattr(algorithm, name):
            refuse_unused(config, "algorithm", f"without algorithm.{name}", *dependents)
    if algorithm.resample != "pow":
        refuse_unused(config, "algorithm", "without algorithm.resample=pow", "resample_power")
    if not (algorithm.kl_coef or algorithm.entropy_coef or objective.needs_critic):
        refuse_unused(
            config, "algorithm", "without a KL loss, an entropy bonus or a critic", "other_aggregation"
        )
    if "seq-mean-token-sum-norm" not in (objective.aggregation, algorithm.other_aggregation):
        refuse_unused(config, "algorithm", f"with {objective.aggregation}", "length_norm")
    if "reward_components" not in estimator.inputs:
        refuse_unused(config, "algorithm", f"with {estimator.name}", "reward_parts")
    if estimator.name == "gdpo":
        reason = "with gdpo, which reads the reward's parts alone"
        refuse_unused(config, "algorithm", reason, "reward_kl_coef", "overlong_buffer")
    if not objective.corrections.weights:
        refuse_unused(config, "correction", "without correction.weights", "cap", "keep_between", "normalize")
    if objective.corrections.keep_between:
        refuse_unused(config, "correction", "with correction.keep_between", "cap")


def _rehearse(objective: Objective, parts: int) -> None:
    """The built-in functions check their own options, so each is called on two tokens."""
    zeros, mask = torch.zeros(2, 1), torch.ones(2, 1, dtype=torch.bool)
    special = {"mask": mask, "selected": mask, "generator": None, "reward_components": torch.zeros(parts, 2)}
    special |= dict.fromkeys(("groups", "episodes", "greedy_scores"), torch.arange(2))
    for plugin in (objective.advantages.estimator, objective.policy, objective.selection):
        if plugin and plugin.builtin:
            with _naming(f"{plugin.key}_options"):
                plugin(dict.fromkeys(plugin.inputs, zeros) | special)
    with _naming("correction.keep_between"):
        correction.importance_weights(objective.corrections, zeros, zeros, mask)
    with _naming("correction.reject"):
        correction.kept_tokens(objective.corrections, zeros, zeros, mask)


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{key}: {error}.") from None
