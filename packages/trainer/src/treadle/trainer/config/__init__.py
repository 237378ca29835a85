"""The options of a run, and how they are read and shown."""

from treadle.trainer.config.options import (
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
    refuse_unused,
)
from treadle.trainer.config.reading import load_config
from treadle.trainer.config.showing import as_plain, as_yaml, describe_keys

__all__ = [
    "ActorOptions",
    "ClusterOptions",
    "Config",
    "CriticOptions",
    "DataOptions",
    "Needs",
    "ReferenceOptions",
    "RolloutOptions",
    "RunOptions",
    "ValidationOptions",
    "as_plain",
    "as_yaml",
    "describe_keys",
    "load_config",
    "refuse_unused",
]
