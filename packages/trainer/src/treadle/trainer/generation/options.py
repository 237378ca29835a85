"""The config of a command that samples and does not train."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

from treadle.protocol import Sampling, UserError, option
from treadle.trainer.config import (
    ClusterOptions,
    Config,
    DataOptions,
    RolloutOptions,
    ValidationOptions,
    refuse_unused,
)
from treadle.trainer.config.data import Sources
from treadle.trainer.config.reading import keys_of

# The keys of a training run that count here too, and the sections that do apart from some keys.
_ALSO_HERE = ("run.dir", "run.seed")
_SECTIONS = ("model", "data", "rollout", "cluster", "reward", "agent", "sandbox", "judge", "classifier")
_OF_TRAINING = (
    *("model.lora_rank", "model.lora_alpha", "model.lora_targets", "model.lora_export"),
    *("model.freeze_vision", "data.shuffle", "data.epochs", "data.weights"),
    *("rollout.max_staleness", "rollout.router_replay", "rollout.sleep"),
    *("cluster.critic_workers", "cluster.reference_workers"),
)
_SIGNS_OF_TRAINING = ("actor.", "algorithm.", "validation.", "run.steps")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(DataOptions):
    """The prompts."""

    val: Sources | None = option(
        None, "A .jsonl, .json, .parquet or .csv file or URL, a hub id, or a list of them.", path=True
    )
    train: Sources = option((), "In place of data.val. Of a hub id it takes the split train.", path=True)
    shuffle: bool = option(False, "The prompts keep their order.")


@dataclass(frozen=True, kw_only=True)
class GenerationRolloutOptions(RolloutOptions):
    """How responses are generated."""

    n: int = option(1, "The responses to each prompt.", ge=1)
    memory_share: float = option(0.85, "The share of each device's memory that a server takes.", gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class GenerationClusterOptions(ClusterOptions):
    """Where the samplers run."""

    workers: int = option(1, "The devices to sample on.", ge=1)
    samplers: int = option(0, "In place of workers: this many samplers, each replaced alone if lost.", ge=0)

    @property
    def own_workers(self) -> dict[str, int]:
        return {} if self.samplers else {"actor": self.workers}


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    """Where the responses go."""

    to: Path | None = option(
        None, "A .jsonl or .parquet file; null is generations.jsonl in run.dir.", path=True
    )

    def __post_init__(self) -> None:
        if self.to and self.to.suffix not in (".jsonl", ".parquet"):
            raise UserError(f"generate.to: {self.to} must end in .jsonl or .parquet.")


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(Config):
    """The sections of a run, with the same meaning as far as they have an effect."""

    needs_reward: ClassVar[bool] = False
    trains = False

    data: PromptOptions
    rollout: GenerationRolloutOptions
    cluster: GenerationClusterOptions = field(default_factory=GenerationClusterOptions)
    generate: GenerateOptions = field(default_factory=GenerateOptions)

    def __post_init__(self) -> None:
        for key in self.idle_keys():
            section, name = key.split(".")
            instead = f"here, where rollout.{name} does its job" if section == "validation" else None
            refuse_unused(self, section, instead or "where nothing is trained", name)
        if not (self.data.train or self.data.val):
            raise UserError("data.val: this key is required. Name a file or a hub id with the prompts.")
        if self.data.val:
            refuse_unused(self, "data", "beside data.val", "train")
        super().__post_init__()
        if self.rollout.temperature == 0:
            refuse_unused(self, "rollout", "at rollout.temperature 0", "n", "top_p", "top_k")
        if self.cluster.samplers:
            refuse_unused(self, "cluster", "beside cluster.samplers", "workers")
        if self.rollout.external:
            refuse_unused(self, "cluster", "with servers that are already running", "workers")
        if not self.rollout.lacks_weights(self.model):
            refuse_unused(self, "rollout", "for a server that reads the weights itself", "transport")

    @classmethod
    def idle_keys(cls) -> list[str]:
        """Those that only training reads. They are refused, and `--help` leaves them out."""
        others = {section.name for section in fields(Config)} - {*_SECTIONS}
        return [
            name
            for name, key in keys_of(cls).items()
            if name in _OF_TRAINING or (key.section in others and name not in _ALSO_HERE)
        ]

    @classmethod
    def adopt(cls, file: dict[str, Any], overridden: Collection[str]) -> dict[str, Any]:
        """A training config stands for its validation: the prompts and the sampling are those."""
        flat: dict[str, Any] = {}
        for name, value in file.items():
            is_section = "." not in name and isinstance(value, dict)
            flat |= {f"{name}.{key}": item for key, item in value.items()} if is_section else {name: value}
        has_both = flat.get("data.train") and flat.get("data.val")
        if not (has_both or any(name.startswith(_SIGNS_OF_TRAINING) for name in flat)):
            return file
        for declared in fields(ValidationOptions):
            value = flat.get(f"validation.{declared.name}", declared.default)
            if value is not None or declared.name != "max_tokens":
                flat[f"rollout.{declared.name}"] = value
        idle = {*cls.idle_keys(), *(["data.train"] if has_both or "data.val" in overridden else [])}
        if not flat.get("rollout.urls"):
            idle |= {"rollout.transport", "rollout.weights_dir"}
        if flat.get("cluster.samplers"):
            idle.add("cluster.workers")
        sections = {section.name for section in fields(cls)}
        return {
            name: value
            for name, value in flat.items()
            if name.partition(".")[0] in sections and ".".join(name.split(".")[:2]) not in idle
        }

    @property
    def validation_sampling(self) -> Sampling:
        return self.rollout

    @property
    def output(self) -> Path:
        return self.generate.to or self.run.dir / "generations.jsonl"
