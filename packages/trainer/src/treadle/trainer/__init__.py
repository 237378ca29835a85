"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

from treadle.trainer.command import run_command
from treadle.trainer.config import (
    ActorOptions,
    AlgorithmOptions,
    Config,
    CriticOptions,
    DataOptions,
    ReferenceOptions,
    RolloutOptions,
    RunOptions,
    load_config,
    refuse_unused,
)
from treadle.trainer.objective import critic_loss, for_actor, policy_loss, with_advantages, with_loss_weights
from treadle.trainer.run import Run, open_run

__all__ = [
    "ActorOptions",
    "AlgorithmOptions",
    "Config",
    "CriticOptions",
    "DataOptions",
    "ReferenceOptions",
    "RolloutOptions",
    "Run",
    "RunOptions",
    "critic_loss",
    "for_actor",
    "load_config",
    "open_run",
    "policy_loss",
    "refuse_unused",
    "run_command",
    "with_advantages",
    "with_loss_weights",
]
