"""The options of a run, and how they are read and shown."""

from treadle.trainer.config.data import ChatOptions, DataOptions, PairOptions
from treadle.trainer.config.options import (
    ActorOptions,
    ClusterOptions,
    Config,
    CriticOptions,
    ExampleConfig,
    FineTuneOptions,
    Needs,
    ReferenceOptions,
    RolloutOptions,
    RunConfig,
    RunOptions,
    TrackingOptions,
    ValidationOptions,
    refuse_unused,
)
from treadle.trainer.config.reading import load_config
from treadle.trainer.config.rows import Rows
from treadle.trainer.config.showing import as_plain, as_yaml, describe_keys, fit_to_show, secrets_of

__all__ = [
    "ActorOptions",
    "ChatOptions",
    "ClusterOptions",
    "Config",
    "CriticOptions",
    "DataOptions",
    "ExampleConfig",
    "FineTuneOptions",
    "Needs",
    "PairOptions",
    "ReferenceOptions",
    "RolloutOptions",
    "Rows",
    "RunConfig",
    "RunOptions",
    "TrackingOptions",
    "ValidationOptions",
    "as_plain",
    "as_yaml",
    "describe_keys",
    "fit_to_show",
    "load_config",
    "refuse_unused",
    "secrets_of",
]
