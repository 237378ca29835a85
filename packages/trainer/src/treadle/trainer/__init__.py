"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

from treadle.trainer.cluster import RankLost
from treadle.trainer.command import run_command
from treadle.trainer.config import (
    ActorOptions,
    ClusterOptions,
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
from treadle.trainer.restarts import restarting
from treadle.trainer.run import Run, open_run
from treadle.trainer.stopping import Stopped

__all__ = [
    "ActorOptions",
    "AlgorithmOptions",
    "ClusterOptions",
    "Config",
    "CorrectionOptions",
    "CriticOptions",
    "DataOptions",
    "Needs",
    "Objective",
    "RankLost",
    "ReferenceOptions",
    "RolloutOptions",
    "Run",
    "RunOptions",
    "Stopped",
    "ValidationOptions",
    "check_objective",
    "load_config",
    "open_run",
    "restarting",
    "run_command",
]
