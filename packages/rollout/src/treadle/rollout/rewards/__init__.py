"""Reward functions, and the worker processes that run them."""

from treadle.rollout.rewards.builtin import exact_match, gsm8k, last_number
from treadle.rollout.rewards.pool import RewardFailure, RewardOptions, RewardPool, Score

__all__ = ["RewardFailure", "RewardOptions", "RewardPool", "Score", "exact_match", "gsm8k", "last_number"]
