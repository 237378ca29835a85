"""Reward functions and models, and the worker processes that run them."""

from treadle.rollout.rewards.batcher import Batcher
from treadle.rollout.rewards.builtin import (
    exact_match,
    gsm8k,
    last_number,
    math_verify,
    multiple_choice,
    reasoning_gym,
    regex_format,
)
from treadle.rollout.rewards.classifier import ClassifierOptions, Logits, conversation_tokens
from treadle.rollout.rewards.code import code_tests
from treadle.rollout.rewards.combined import Rewards, add_up
from treadle.rollout.rewards.judge import JudgeOptions
from treadle.rollout.rewards.options import Function, RewardFailure, RewardOptions, Score, answer_of
from treadle.rollout.rewards.pool import RewardPool
from treadle.rollout.rewards.siblings import Siblings
from treadle.rollout.rewards.worker import RewardWorker, as_figures, describe_error, load_function

__all__ = [
    "Batcher",
    "ClassifierOptions",
    "Function",
    "JudgeOptions",
    "Logits",
    "RewardFailure",
    "RewardOptions",
    "RewardPool",
    "RewardWorker",
    "Rewards",
    "Score",
    "Siblings",
    "add_up",
    "answer_of",
    "as_figures",
    "code_tests",
    "conversation_tokens",
    "describe_error",
    "exact_match",
    "gsm8k",
    "last_number",
    "load_function",
    "math_verify",
    "multiple_choice",
    "reasoning_gym",
    "regex_format",
]
