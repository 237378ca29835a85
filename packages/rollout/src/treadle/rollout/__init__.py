"""Generates episodes and scores them."""

from treadle.rollout.agents import Agent, AgentOptions, Chat, Outcome, Task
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
    "Outcome",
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
    "Transcript",
    "Workspace",
    "open_sampler",
    "single_answer",
]
