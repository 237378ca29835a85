"""Generates episodes and scores them."""

from treadle.rollout.backends import SamplerOptions, open_sampler
from treadle.rollout.episode import Transcript, single_answer
from treadle.rollout.native import NativeOptions, NativeSampler
from treadle.rollout.pool import Router, SamplerPool
from treadle.rollout.rewards import RewardFailure, RewardOptions, RewardPool, Score
from treadle.rollout.sampler import Sampler

__all__ = [
    "NativeOptions",
    "NativeSampler",
    "RewardFailure",
    "RewardOptions",
    "RewardPool",
    "Router",
    "Sampler",
    "SamplerOptions",
    "SamplerPool",
    "Score",
    "Transcript",
    "open_sampler",
    "single_answer",
]
