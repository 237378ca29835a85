"""What is learned from the rewards, and how the sampler's errors are corrected."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from treadle import algos
from treadle.protocol import UserError, option
from treadle.trainer.objective.plugin import Named


@dataclass(frozen=True, kw_only=True)
class AlgorithmOptions:
    """What is learned from the rewards."""

    advantage: Named = option(
        "grpo", f"file.py:name, or one of {', '.join(algos.ADVANTAGES)}. gae brings a critic.", path=True
    )
    advantage_options: dict[str, Any] = option(
        dict, "The estimator's options, such as gamma or divide_by_std."
    )
    loss: Named = option("vanilla", f"file.py:name, or one of {', '.join(algos.POLICY_LOSSES)}.", path=True)
    loss_options: dict[str, Any] = option(dict, "The loss's options, such as clip_high.")
    aggregation: algos.Aggregation | None = option(
        None, "How the losses of tokens add up; null is the choice of the loss's paper, else token-mean."
    )
    other_aggregation: algos.Aggregation | None = option(
        None, "How those of the KL, the entropy and the critic add up; null is as the policy's."
    )
    length_norm: float | None = option(None, "For seq-mean-token-sum-norm; null is rollout.max_tokens.", gt=0)
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.")
    top_entropy: float | None = option(
        None, "Apply the policy loss only to this share of the tokens, those of highest entropy.", gt=0, le=1
    )
    kl_coef: float = option(0.0, "The weight in the loss of the KL to the starting model.", ge=0)
    kl_estimator: algos.Estimator = option("k3", "How that KL is estimated.")
    reward_kl_coef: float = option(0.0, "The weight of the same KL as a charge on each token's reward.", ge=0)
    reward_kl_estimator: algos.Estimator = option("k1", "How that KL is estimated.")
    reward_kl_target: float | None = option(None, "Adapt reward_kl_coef to hold the KL at this.", gt=0)
    reward_kl_horizon: int = option(10_000, "The responses over which it changes by a fifth at most.", ge=1)
    reward_parts: tuple[str, ...] = option((), "For gdpo: the entries of the reward's dict to treat apart.")
    filter_groups: str | None = option(
        None, "Replace the groups in which this entry of the reward, such as score, is the same for all."
    )
    filter_rounds: int = option(
        10, "A step tries at most this many times run.prompts_per_step prompts.", ge=1
    )
    overlong_buffer: int | None = option(
        None, "Penalise a response that ends this near rollout.max_tokens.", ge=1
    )
    overlong_factor: float = option(1.0, "That penalty at rollout.max_tokens.", gt=0)
    resample: algos.Resampling | None = option(None, "PF-PPO: redraw each step's responses by their reward.")
    resample_power: float = option(2.0, "The exponent for resample=pow.", ge=0)
    critic_warmup: int = option(0, "The first steps, in which only the critic is updated.", ge=0)


_TOKEN: dict[str, Any] = {"weights": "token"}
_SEQUENCE: dict[str, Any] = {"weights": "sequence"}
_ICEPOP = _TOKEN | {"keep_between": (0.5, 5.0)}
_GEO: dict[str, Any] = {"reject": {"seq_mean_k1": (0.999, 1.001)}}
_K3: dict[str, Any] = {"reject": {"seq_mean_k3": 0.01}}

# The names are verl's. One starts with its mode, and `_pg_` brings the REINFORCE loss.
PRESETS: dict[str, dict[str, Any]] = {
    "decoupled_token_is": _TOKEN,
    "decoupled_token_icepop": _ICEPOP,
    "decoupled_seq_is": _SEQUENCE,
    "decoupled_seq_is_rs": _SEQUENCE | {"reject": {"seq_sum_k1": (0.5, 2.0)}},
    "decoupled_geo_rs": _GEO,
    "decoupled_geo_rs_token_tis": _GEO | _TOKEN,
    "decoupled_geo_rs_seq_tis": _GEO | _SEQUENCE,
    "decoupled_k3_rs": _K3,
    "decoupled_k3_rs_token_tis": _K3 | _TOKEN,
    "decoupled_k3_rs_seq_tis": _K3 | _SEQUENCE,
    "bypass_ppo_clip": {},
    "bypass_ppo_clip_geo_rs": _GEO,
    "bypass_ppo_clip_k3_rs": _K3,
    "bypass_pg_is": _SEQUENCE,
    "bypass_pg_token_icepop": _ICEPOP,
    "bypass_pg_geo_rs": _GEO,
    "bypass_pg_geo_rs_token_tis": _GEO | _TOKEN,
    "bypass_pg_geo_rs_seq_tis": _GEO | _SEQUENCE,
}


@dataclass(frozen=True, kw_only=True)
class CorrectionOptions:
    """Corrects for a sampler whose probabilities differ from the engine's."""

    preset: str | None = option(None, f"Fills in the keys that are not set: {', '.join(PRESETS)}.")
    mode: Literal["decoupled", "bypass"] | None = option(
        None,
        "The old policy is the engine's, or with bypass the sampler's; null is the preset's, else decoupled.",
    )
    weights: algos.Level | None = option(
        None, "Weigh the loss by the engine's probability over the sampler's."
    )
    cap: float = option(2.0, "The largest weight.", gt=0)
    keep_between: tuple[float, float] | None = option(
        None, "In place of the cap: zero the weights outside these."
    )
    normalize: bool = option(False, "Scale the weights to a mean of 1.")
    reject: dict[str, float | tuple[float, float]] = option(
        dict, "Rules that reject tokens or responses, each with its limit, or for k1 its [low, high]."
    )

    def resolved(self) -> "CorrectionOptions":
        if self.preset is None:
            return replace(self, mode=self.mode or "decoupled")
        if self.preset not in PRESETS:
            raise UserError(f"correction.preset: {self.preset!r} is not one of {', '.join(PRESETS)}.")
        preset = CorrectionOptions(**{"mode": self.preset.partition("_")[0], **PRESETS[self.preset]})
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(preset, **{k: v for k, v in values.items() if v != getattr(CorrectionOptions(), k)})
