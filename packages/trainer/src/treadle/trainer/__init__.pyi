from .cluster import EngineHandle, RankLost
from .command import run_command
from .config import (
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
    TrackingOptions,
    ValidationOptions,
    load_config,
    refuse_unused,
)
from .exporting import ExportOptions, export_checkpoint
from .feed import Measure
from .objective import AlgorithmOptions, CorrectionOptions, Objective, check_objective, check_warmup
from .objective.distillation import DistillOptions, DistillValidationOptions
from .objective.preference import (
    OnlinePreferenceOptions,
    PreferenceOptions,
    RankingOptions,
    as_comparisons,
    with_unit_weights,
)
from .objective.teachers import TeacherOptions, Teachers
from .offline import open_examples
from .restarts import restarting
from .rollouts import open_run
from .run import Run
from .stopping import Stopped

__all__ = [
    "ActorOptions",
    "AlgorithmOptions",
    "ChatOptions",
    "ClusterOptions",
    "Config",
    "CorrectionOptions",
    "CriticOptions",
    "DataOptions",
    "DistillOptions",
    "DistillValidationOptions",
    "EngineHandle",
    "ExampleConfig",
    "ExportOptions",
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
    "TeacherOptions",
    "Teachers",
    "TrackingOptions",
    "ValidationOptions",
    "as_comparisons",
    "check_objective",
    "check_warmup",
    "export_checkpoint",
    "load_config",
    "open_examples",
    "open_run",
    "refuse_unused",
    "restarting",
    "run_command",
    "with_unit_weights",
]
