"""`Objective` tells a loop what to compute, and prepares its batches for the losses."""

import functools
import random
from typing import Any, Self

import numpy as np
import torch

from treadle import algos
from treadle.protocol import DataProto, Loss, Metrics, UserError
from treadle.trainer.config import Needs
from treadle.trainer.objective import losses
from treadle.trainer.objective.advantages import INPUTS, Advantages
from treadle.trainer.objective.options import AlgorithmOptions, CorrectionOptions
from treadle.trainer.objective.plugin import Plugin, refuse_unknown_options

_LIVE = ("logp", "entropy", "sum_prob_squared")  # a loss gets these from the update's own pass
_MOVE_WITHOUT_ADVANTAGE = ("dro", "kl_cov")  # they also hold the policy near the old one


class Objective:
    """Built from the signatures of the estimator and the loss, so it supplies what they read and no more.

    Args:
        on_policy: whether a step is one update, from the weights that sampled its batch.
    """

    def __init__(
        self, options: AlgorithmOptions, corrections: CorrectionOptions, *, on_policy: bool, max_tokens: int
    ) -> None:
        self._options = options
        self.corrections = corrections.resolved()
        self.advantages = Advantages(options, self.corrections, max_tokens)
        named = options.loss
        if "_pg_" in (corrections.preset or ""):
            if named not in ("vanilla", "gpg"):
                raise UserError(
                    f"algorithm.loss: the preset {corrections.preset} has the REINFORCE loss, gpg."
                )
            named = "gpg"
        name = named if isinstance(named, str) else ""
        offered = (*INPUTS, "logp", "advantages", *["selected"] * (name in algos.SELECTIONS), "returns")
        self.policy = Plugin("algorithm.loss", named, algos.POLICY_LOSSES, options.loss_options, offered)
        self.selection = None
        if name in algos.SELECTIONS:
            offered = (*offered, "generator")
            self.selection = Plugin("algorithm.loss", name, algos.SELECTIONS, options.loss_options, offered)
        refuse_unknown_options(options.advantage_options, self.advantages.estimator)
        refuse_unknown_options(options.loss_options, self.policy, *filter(None, [self.selection]))
        self.aggregation = options.aggregation or algos.DEFAULT_AGGREGATION.get(name, "token-mean")
        self._weights = {"loss_weight": options.other_aggregation or self.aggregation}
        if options.top_entropy or options.other_aggregation:
            self._weights["policy_weight"] = self.aggregation
        self._generator = torch.Generator()
        self._length_norm = options.length_norm or max_tokens

        estimator = self.advantages.estimator
        reads = {*estimator.inputs, *self.policy.inputs}
        self.needs_critic = bool({"values", "returns"} & reads)
        self.needs_reference = bool(options.kl_coef or options.reward_kl_coef or "ref_logp" in reads)
        # What the actor computes on the whole batch before any update, and on a part before its update.
        self.step_outputs = [name for name in _LIVE[1:] if name in estimator.inputs]
        reads_old = options.reward_kl_coef or {"old_logp", "is_weights"} & {*estimator.inputs}
        needs_old = reads_old or self.corrections.normalize or not on_policy
        if self.step_outputs or (needs_old and self.corrections.mode == "decoupled"):
            self.step_outputs.append("logp")
        self.part_outputs = ["logp", "entropy"] if self.selection or options.top_entropy else []
        compares = (
            self.step_outputs or self.corrections.mode == "bypass" or "rollout_logp" in estimator.inputs
        )
        self.needs = Needs(
            columns=tuple(dict.fromkeys(estimator.columns + self.policy.columns)),
            greedy_scores="greedy_scores" in reads,
            turns=bool({"turns", "turn_rewards"} & reads),
            reward_parts=options.reward_parts,
            filter_by=options.filter_groups,
            filter_rounds=options.filter_rounds,
            bulk=("tokens", "version") if compares else ("tokens", "version", "rollout_logp"),
        )

    @classmethod
    def of(cls, config: Any) -> Self:
        """`config` has the sections `run`, `rollout`, `actor`, `algorithm` and `correction`."""
        prompts, correction = config.run.prompts_per_step, config.correction
        on_policy = config.actor.epochs == 1 and (config.actor.minibatch or prompts) >= prompts
        if config.rollout.max_staleness and correction == CorrectionOptions():
            correction = CorrectionOptions(weights="token")  # older weights sampled the batch
        return cls(config.algorithm, correction, on_policy=on_policy, max_tokens=config.rollout.max_tokens)

    def with_advantages(self, batch: DataProto, seed: int) -> tuple[DataProto, Metrics]:
        """`batch` has the `step_outputs`, and `ref_logp` and `values` if they are needed."""
        if self.corrections.mode == "bypass":
            batch.set_flat("old_logp", batch.flat("rollout_logp"))
        elif "logp" in batch:
            batch.set_flat("old_logp", batch.flat("logp"))
        # The generator reads only 32 bits of its seed.
        return self.advantages(batch, self._generator.manual_seed(random.Random(seed).getrandbits(32)))

    def with_loss_weights(self, part: DataProto) -> DataProto:
        """Makes the choices across tokens. `part` is all that one update sees, with the `part_outputs`."""
        given = (part if self.part_outputs else part.select("loss_mask")).where("loss_mask").as_padded()
        trained = mask = given["mask"]
        if self.selection:
            selected = self.selection({"old_logp": given["logp"], "generator": self._generator} | given)
            part.set_padded("selected", selected, where="loss_mask")
        if self._options.top_entropy:
            trained = algos.select_top_entropy(given["entropy"], mask, fraction=self._options.top_entropy)
        for name, tokens in {"policy_weight": trained, "loss_weight": mask}.items():
            if name in self._weights:
                weights = algos.token_weights(
                    tokens, self._weights[name], length_norm=self._length_norm, episodes=part["episodes"]
                )
                part.set_padded(name, weights, where="loss_mask")
        return part

    def for_actor(self, part: DataProto) -> DataProto:
        """Leaves out the rows that cannot move the actor. If that is all, one stays for the metrics."""
        options = self._options
        only_advantages = self.policy.builtin and self.policy.name not in _MOVE_WITHOUT_ADVANTAGE
        if options.kl_coef or options.entropy_coef or not only_advantages:
            return part
        moves = torch.from_numpy(
            np.logical_or.reduceat(part.flat("advantages").numpy() != 0, part.offsets[:-1])
        )
        return part if moves.all() else part[moves] if moves.any() else part[:1]

    @property
    def actor_loss(self) -> Loss:
        bypass = self.corrections.mode == "bypass"
        fields = [
            name for name in self.policy.inputs if name not in ("mask", "old_logp", "is_weights", *_LIVE)
        ]
        fields += [f"column/{name}" for name in self.policy.columns]
        fields += ["rollout_logp", *self._weights]
        if bypass or self.step_outputs:
            fields += ["old_logp"] if bypass else ["old_logp", "is_weights"]
        if self._options.kl_coef:
            fields.append("ref_logp")
        outputs = _LIVE if "sum_prob_squared" in self.policy.inputs else _LIVE[:2]
        function = functools.partial(losses.actor_loss, self.policy, self._options, self.corrections)
        return Loss(function, outputs, tuple(fields))

    @staticmethod
    def critic_loss(clip: float) -> Loss:
        return Loss(
            functools.partial(losses.critic_loss, clip), ("value",), ("values", "returns", "loss_weight")
        )

    def state(self) -> dict[str, Any]:
        return {"reward_kl_coef": self.advantages.reward_kl_coef} if self._options.reward_kl_target else {}

    def restore(self, state: dict[str, Any]) -> None:
        if self._options.reward_kl_target:
            self.advantages.reward_kl_coef = state.get("reward_kl_coef", self._options.reward_kl_coef)
