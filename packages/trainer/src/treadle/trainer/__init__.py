"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

from treadle.trainer.command import run_command
from treadle.trainer.config import (
    ActorOptions,
    Config,
    CriticOptions,
    DataOptions,
    Needs,
    ReferenceOptions,
    RolloutOptions,
    RunOptions,
    ValidationOptions,
    load_config,
)
from treadle.trainer.objective import AlgorithmOptions, CorrectionOptions, Objective, check_objective
from treadle.trainer.run import Run, open_run
from treadle.trainer.stopping import Stopped

__all__ = [
    "ActorOptions",
    "AlgorithmOptions",
    "Config",
    "CorrectionOptions",
    "CriticOptions",
    "DataOptions",
    "Needs",
    "Objective",
    "ReferenceOptions",
    "RolloutOptions",
    "Run",
    "RunOptions",
    "Stopped",
    "ValidationOptions",
    "check_objective",
    "load_config",
    "open_run",
    "run_command",
]
