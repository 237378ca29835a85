"""Reward functions, and the worker processes that run them."""

from treadle.rollout.rewards.builtin import exact_match, gsm8k, last_number
from treadle.rollout.rewards.pool import RewardFailure, RewardOptions, RewardPool, Score
from treadle.rollout.rewards.worker import describe_error, load_function

__all__ = [
    "RewardFailure",
    "RewardOptions",
    "RewardPool",
    "Score",
    "describe_error",
    "exact_match",
    "gsm8k",
    "last_number",
    "load_function",
]
