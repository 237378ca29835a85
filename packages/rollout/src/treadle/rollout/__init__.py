"""Generates episodes and scores them."""

from treadle.rollout.agents import Agent, AgentOptions, Chat, Task, Trajectory
from treadle.rollout.backends import SamplerOptions, open_sampler
from treadle.rollout.episode import Transcript, single_answer
from treadle.rollout.native import NativeOptions, NativeSampler
from treadle.rollout.pool import Router, SamplerPool
from treadle.rollout.rewards import (
    ClassifierOptions,
    JudgeOptions,
    RewardFailure,
    RewardOptions,
    RewardPool,
    Rewards,
    RewardWorker,
    Score,
    answer_of,
)
from treadle.rollout.sampler import Sampler
from treadle.rollout.sandbox import Sandbox, SandboxOptions, ToolFailure, Workspace

__all__ = [
    "Agent",
    "AgentOptions",
    "Chat",
    "ClassifierOptions",
    "JudgeOptions",
    "NativeOptions",
    "NativeSampler",
    "RewardFailure",
    "RewardOptions",
    "RewardPool",
    "RewardWorker",
    "Rewards",
    "Router",
    "Sampler",
    "SamplerOptions",
    "SamplerPool",
    "Sandbox",
    "SandboxOptions",
    "Score",
    "Task",
    "ToolFailure",
    "Trajectory",
    "Transcript",
    "Workspace",
    "answer_of",
    "open_sampler",
    "single_answer",
]
