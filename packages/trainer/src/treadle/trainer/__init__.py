"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

from treadle.trainer.cluster import EngineHandle, RankLost
from treadle.trainer.command import run_command
from treadle.trainer.config import (
    ActorOptions,
    ChatOptions,
    ClusterOptions,
    Config,
    CriticOptions,
    DataOptions,
    ExampleConfig,
    FineTuneOptions,
    Needs,
    PairOptions,
    ReferenceOptions,
    RolloutOptions,
    RunConfig,
    RunOptions,
    ValidationOptions,
    load_config,
    refuse_unused,
)
from treadle.trainer.feed import Measure
from treadle.trainer.objective import AlgorithmOptions, CorrectionOptions, Objective, check_objective
from treadle.trainer.objective.preference import (
    OnlinePreferenceOptions,
    PreferenceOptions,
    RankingOptions,
    as_comparisons,
    with_unit_weights,
)
from treadle.trainer.offline import open_examples
from treadle.trainer.restarts import restarting
from treadle.trainer.rollouts import open_run
from treadle.trainer.run import Run
from treadle.trainer.stopping import Stopped

__all__ = [
    "ActorOptions",
    "AlgorithmOptions",
    "ChatOptions",
    "ClusterOptions",
    "Config",
    "CorrectionOptions",
    "CriticOptions",
    "DataOptions",
    "EngineHandle",
    "ExampleConfig",
    "FineTuneOptions",
    "Measure",
    "Needs",
    "Objective",
    "OnlinePreferenceOptions",
    "PairOptions",
    "PreferenceOptions",
    "RankLost",
    "RankingOptions",
    "ReferenceOptions",
    "RolloutOptions",
    "Run",
    "RunConfig",
    "RunOptions",
    "Stopped",
    "ValidationOptions",
    "as_comparisons",
    "check_objective",
    "load_config",
    "open_examples",
    "open_run",
    "refuse_unused",
    "restarting",
    "run_command",
    "with_unit_weights",
]
