"""Generates episodes and scores them."""

from treadle.rollout.episode import Transcript, single_answer
from treadle.rollout.native import NativeOptions, NativeSampler
from treadle.rollout.rewards import RewardFailure, RewardOptions, RewardPool, Score
from treadle.rollout.sampler import Sampler

__all__ = [
    "NativeOptions",
    "NativeSampler",
    "RewardFailure",
    "RewardOptions",
    "RewardPool",
    "Sampler",
    "Score",
    "Transcript",
    "single_answer",
]
