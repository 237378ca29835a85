"""Advantages, losses and corrections for RL on language models, as pure functions.

Tensors are `[rows, tokens]` with a mask, and nothing outside the mask is read. A loss gives a term for each
token, `token_weights` gives a weight for each token of the whole batch, and `(term * weight).sum()` adds up
over any split of its rows. Tensors have the same names in every function, and options have defaults.
"""

from treadle.algos.advantages import (
    ADVANTAGES,
    gae,
    gdpo,
    gpg,
    grpo,
    grpo_passk,
    opo,
    optimal_token_baseline,
    reinforce_plus_plus,
    reinforce_plus_plus_baseline,
    remax,
    rloo,
)
from treadle.algos.aggregation import Aggregation, Terms, token_weights
from treadle.algos.correction import Level, RejectionRule, importance_weights, mismatch, rejection_mask
from treadle.algos.distillation import Divergence, Tail, distillation_loss, topk_distillation_loss
from treadle.algos.divergence import Estimator, kl
from treadle.algos.losses import (
    DEFAULT_AGGREGATION,
    POLICY_LOSSES,
    cispo_loss,
    clip_cov_loss,
    clipped_loss,
    dppo_kl_loss,
    dppo_tv_loss,
    dro_loss,
    entropy_loss,
    geo_mean_loss,
    gspo_loss,
    kl_cov_loss,
    reinforce_loss,
    sapo_loss,
    value_loss,
)
from treadle.algos.masking import masked, whiten
from treadle.algos.preference import bradley_terry_loss, dpo_loss, ipo_loss, sppo_loss
from treadle.algos.rewards import (
    Resampling,
    adapt_kl_coef,
    group_filter,
    kl_in_reward,
    last_token_rewards,
    overlong_penalty,
    pf_ppo_resample,
)
from treadle.algos.selection import SELECTIONS, select_clip_cov, select_kl_cov, select_top_entropy

__all__ = [
    "ADVANTAGES",
    "DEFAULT_AGGREGATION",
    "POLICY_LOSSES",
    "SELECTIONS",
    "Aggregation",
    "Divergence",
    "Estimator",
    "Level",
    "RejectionRule",
    "Resampling",
    "Tail",
    "Terms",
    "adapt_kl_coef",
    "bradley_terry_loss",
    "cispo_loss",
    "clip_cov_loss",
    "clipped_loss",
    "distillation_loss",
    "dpo_loss",
    "dppo_kl_loss",
    "dppo_tv_loss",
    "dro_loss",
    "entropy_loss",
    "gae",
    "gdpo",
    "geo_mean_loss",
    "gpg",
    "group_filter",
    "grpo",
    "grpo_passk",
    "gspo_loss",
    "importance_weights",
    "ipo_loss",
    "kl",
    "kl_cov_loss",
    "kl_in_reward",
    "last_token_rewards",
    "masked",
    "mismatch",
    "opo",
    "optimal_token_baseline",
    "overlong_penalty",
    "pf_ppo_resample",
    "reinforce_loss",
    "reinforce_plus_plus",
    "reinforce_plus_plus_baseline",
    "rejection_mask",
    "remax",
    "rloo",
    "sapo_loss",
    "select_clip_cov",
    "select_kl_cov",
    "select_top_entropy",
    "sppo_loss",
    "token_weights",
    "topk_distillation_loss",
    "value_loss",
    "whiten",
]
