"""The trainer's own options, and the sections that apps have in common."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from treadle.engines import EngineOptions, ModelOptions, TrainOptions, check_adapter_layout, megatron
from treadle.protocol import Sampling, UserError, option
from treadle.rollout import (
    AgentOptions,
    ClassifierOptions,
    JudgeOptions,
    RewardOptions,
    SamplerOptions,
    SandboxOptions,
)
from treadle.trainer.config.data import DataOptions, ExampleOptions, PairOptions


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(SamplerOptions, Sampling):
    """How responses are generated for training."""

    n: int = option(8, "The responses to each prompt.", ge=1)
    max_staleness: int = option(
        0, "How many steps old a response may be when it is trained on; above 0, steps overlap.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """How responses are generated for data.val."""

    n: int = option(1, "The responses to each prompt.", ge=1)
    max_tokens: int | None = option(None, "The most new tokens; null is rollout.max_tokens.", ge=1)
    temperature: float = option(0.0, "As rollout.temperature; 0 is greedy.", ge=0)
    top_p: float = option(1.0, "As rollout.top_p.", gt=0, le=1)
    top_k: int | None = option(None, "As rollout.top_k.", ge=1)


@dataclass(frozen=True, kw_only=True)
class ActorOptions(TrainOptions):
    """The model that is trained."""

    minibatch: int | None = option(None, "The prompts in one update; null is all of the step's.", ge=1)
    epochs: int = option(1, "The passes over each step's responses.", ge=1)


@dataclass(frozen=True, kw_only=True)
class FineTuneOptions(TrainOptions):
    """The model that is trained, on examples."""

    lr: float = option(2e-5, "The learning rate, at its peak.", ge=0)


@dataclass(frozen=True, kw_only=True)
class CriticOptions(TrainOptions):
    """The value model. It starts from `model`, and is updated whenever the actor is."""

    lr: float = option(1e-5, "The learning rate.", ge=0)
    clip: float = option(0.5, "An update gains nothing from moving a value further than this.", gt=0)


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(EngineOptions):
    """The frozen starting model, for the KL."""


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Where the models run."""

    kind: Literal["local", "ray"] = option("local", "local is this process; ray has one for each device.")
    workers: int = option(1, "The training ranks, each with a device.", ge=1)
    samplers: int = option(0, "Samplers with devices of their own; 0 puts them on the training ranks'.", ge=0)
    critic_workers: int = option(0, "Ranks of the critic's own; 0 puts it on the training ranks.", ge=0)
    reference_workers: int = option(0, "Ranks of the reference's own; 0 puts it on the training ranks.", ge=0)
    address: str | None = option(
        None,
        "A Ray cluster's HOST:PORT; null is RAY_ADDRESS, else a private instance.",
        min_length=1,
    )
    nodes: int = option(1, "Begin once the cluster has this many nodes.", ge=1)
    wait_minutes: float = option(2.0, "How long to wait for late nodes and busy devices.", ge=0)
    cpus: int | None = option(None, "The CPUs beside each device; null shares out the nodes'.", ge=1)
    timeout: float = option(
        1800.0, "The seconds after which a collective call or a silent worker fails.", gt=0
    )
    max_restarts: int = option(
        3, "The most restarts from one checkpoint, and replacements of a sampler in one step.", ge=0
    )

    @property
    def own_workers(self) -> dict[str, int]:
        """The ranks of each role that has its own."""
        counts = {"actor": self.workers, "critic": self.critic_workers, "reference": self.reference_workers}
        return {role: count for role, count in counts.items() if count}

    def home_of(self, role: str) -> str:
        """The role on whose ranks `role` runs. Teachers go where a reference would."""
        role = "reference" if role.startswith("teacher") else role
        return role if role in self.own_workers else "actor"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How long the run is, and what it writes."""

    dir: Path = option(Path("runs/default"), "The folder for all outputs. A run resumes from what is there.")
    checkpoints: str | Path | None = option(
        None, "A folder or URL for this run's checkpoints; null is checkpoints/ in run.dir.", path=True
    )
    steps: int | None = option(None, "Stop after this many steps; null leaves it to data.epochs.", ge=1)
    prompts_per_step: int = option(4, "The prompts in a step.", ge=1)
    seed: int = option(0, "Fixes the order of the data and all sampling.", ge=0)
    save_every: int = option(20, "The steps between checkpoints; 0 saves only at the end.", ge=0)
    save_minutes: float | None = option(
        None, "Also save once this long has passed since the last save.", gt=0
    )
    keep_checkpoints: int = option(2, "How many of the newest checkpoints are kept.", ge=1)
    keep_best: bool = option(False, "Also save and keep the step with the best mean score on data.val.")
    max_minutes: float | None = option(None, "After this long, save and exit with status 75.", gt=0)
    start_from: str | Path | None = option(
        None, "A checkpoint of the same model, whose weights a new run starts from.", path=True
    )
    eval_every: int = option(
        20, "The steps between validations, beside those at the start and the end.", ge=0
    )
    samples_per_step: int = option(
        64, "The most training responses of a step that are written to samples/.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class TrackingOptions:
    """Where else the metrics go."""

    to: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = option(
        (), "Any of tensorboard, wandb and mlflow. Each is an extra of the same name."
    )
    project: str = option("treadle", "W&B's project, and MLflow's experiment.", min_length=1)
    name: str | None = option(None, "The run's name there; null is the name of run.dir.", min_length=1)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The sections of every run. An app adds its own to those of a subclass."""

    command: ClassVar[str] = "ppo"  # no other resumes its checkpoints
    classifies: ClassVar[bool] = False  # whether `model` scores whole rows
    trains: ClassVar[bool] = True  # if not, it has samplers and no engines

    model: ModelOptions
    data: DataOptions
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    run: RunOptions = field(default_factory=RunOptions)
    tracking: TrackingOptions = field(default_factory=TrackingOptions)

    def __post_init__(self) -> None:
        if self.trains and not self.data.train:
            raise UserError("data.train: name at least one file or hub id.")
        if not self.data.val:
            refuse_unused(self, "run", "without data.val", "keep_best")
        if not self.tracking.to:
            refuse_unused(self, "tracking", "without tracking.to", "project", "name")
        cluster = self.cluster
        if cluster.kind == "local":
            others = {declared.name for declared in fields(cluster)} - {"kind", "max_restarts"}
            refuse_unused(self, "cluster", "without cluster.kind=ray", *sorted(others))
        for section in fields(self):
            if isinstance(options := getattr(self, section.name), EngineOptions):
                try:
                    options.check_ranks(cluster.own_workers[cluster.home_of(section.name)])
                    for model in self.models_of(section.name):
                        check_adapter_layout(model, options)
                except ValueError as error:
                    raise UserError(f"{section.name}.{error}") from None

    def check_layouts(self) -> None:
        """Raises unless each role's layout suits the model, whose config this reads."""
        for section in fields(self):
            options = getattr(self, section.name)
            if isinstance(options, EngineOptions) and options.backend == "megatron":
                for model in self.models_of(section.name):
                    megatron.check_model(model, options, f"{section.name}.")

    def models_of(self, section: str) -> list[ModelOptions]:
        """Those that run with the engine options in `section`."""
        return [self.model]

    @property
    def epochs(self) -> float:
        return self.data.epochs or (math.inf if self.run.steps else 1)

    @property
    def sampler(self) -> RolloutOptions | None:
        return None

    def for_workers(self) -> "RunConfig":
        """Workers read no section of an app's own, and may not be able to import its class."""
        kind = Config if isinstance(self, Config) else RunConfig
        common = object.__new__(kind)  # an app's checks may be looser than those of `kind`
        vars(common).update({section.name: getattr(self, section.name) for section in fields(kind)})
        vars(common)["trains"] = self.trains
        return common


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The sections of a run that samples its responses."""

    needs_reward: ClassVar[bool] = True

    reward: RewardOptions = field(default_factory=RewardOptions)
    rollout: RolloutOptions
    agent: AgentOptions = field(default_factory=AgentOptions)
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)
    judge: JudgeOptions = field(default_factory=JudgeOptions)
    classifier: ClassifierOptions = field(default_factory=ClassifierOptions)
    validation: ValidationOptions = field(default_factory=ValidationOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_episodes()
        if self.trains and self.rollout.temperature == 0:
            raise UserError(
                "rollout.temperature: greedy responses leave nothing to learn from. Set it above 0."
            )
        if self.rollout.external:
            refuse_unused(self, "cluster", "with servers that are already running", "samplers")
        if not self.data.val:
            refuse_unused(self, "validation", "without data.val")
        elif self.validation.temperature == 0:
            refuse_unused(self, "validation", "at validation.temperature 0", "n", "top_p", "top_k")

    @property
    def sampler(self) -> RolloutOptions:
        return self.rollout

    @property
    def has_reward(self) -> bool:
        """Without one, every episode scores 0."""
        return bool(self.reward.functions or self.agent.gives_reward)

    def _check_episodes(self) -> None:
        agent = self.agent
        if self.needs_reward and not self.has_reward:
            raise UserError("reward.function: this key is required. Name a built-in, or file.py:name.")
        if not agent.enabled:
            refuse_unused(self, "agent", "without agent.tools, mcp, environment or function")
        elif self.data.raw_text:
            raise UserError("data.raw_text: an agent's turns go through the chat template. Leave it out.")
        elif not (agent.tools or agent.mcp):
            unused = ["max_calls", "tool_timeout", "output_chars" if agent.function else "call_format"]
            refuse_unused(self, "agent", "without agent.tools or agent.mcp", *unused)
        refuse_unused_by_reward(self, agent=agent.enabled)
        if self.sandbox.url:
            unused = ["disk_mb", "processes", "workspaces", "python", "read_only"]
            refuse_unused(self, "sandbox", "with sandbox.url", *unused)

    @property
    def validation_sampling(self) -> Sampling:
        own = {name: getattr(self.validation, name) for name in ("temperature", "top_p", "top_k")}
        own["max_tokens"] = self.validation.max_tokens or self.rollout.max_tokens
        return replace(self.rollout, router_replay=False, **own)


@dataclass(frozen=True, kw_only=True)
class ExampleRunOptions(RunOptions):
    """How long the run is, and what it writes."""

    prompts_per_step: int = option(32, "The examples in a step.", ge=1)
    save_every: int = option(200, "The steps between checkpoints; 0 saves only at the end.", ge=0)
    eval_every: int = option(
        200, "The steps between validations, beside those at the start and the end.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(RunConfig):
    """The sections of a run whose responses are in its data."""

    data: ExampleOptions
    run: ExampleRunOptions = field(default_factory=ExampleRunOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_unused(self, "run", "where nothing is sampled", "samples_per_step")
        refuse_unused(self, "cluster", "where nothing is sampled", "samplers")
        refuse_unused(self, "cluster", "without a critic", "critic_workers")
        if not hasattr(self, "reference"):
            refuse_unused(self, "cluster", "without a reference", "reference_workers")
        if isinstance(self.data, PairOptions):
            refuse_unused(self, "data", "for pairs", "answer_key")


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an algorithm wants of each batch, beyond tokens and scores."""

    columns: tuple[str, ...] = ()  # of the data
    greedy_scores: bool = False
    answers: bool = False  # each group gains a row with the data's answer, whose score is infinite
    turns: bool = False
    routes: bool = False
    images: bool = False
    reward_parts: tuple[str, ...] = ()
    filter_by: str | None = None  # an entry of the score that must vary within a group
    filter_rounds: int = 1
    transcripts: bool = False  # the controller gets the tokens too, for samples/
    bulk: tuple[str, ...] = ()  # fields that only engines read, and that need not pass through the controller


def refuse_unused(config: object, section: str, reason: str, *names: str) -> None:
    """Raises if one of the named options of `section`, or any if none is named, is not at its default."""
    options = getattr(config, section)
    for declared in fields(options):
        default = declared.default_factory() if callable(declared.default_factory) else declared.default
        if (not names or declared.name in names) and getattr(options, declared.name) != default:
            raise UserError(f"{section}.{declared.name}: this has no effect {reason}. Leave it out.")


def refuse_unused_by_reward(config: Any, *, agent: bool) -> None:
    """`config` has the sections `reward`, `judge`, `classifier` and `sandbox`. An `agent` uses the last."""
    reward = config.reward
    if not reward.functions:
        refuse_unused(config, "reward", "without reward.function")
    for section in ("judge", "classifier"):
        if not reward.uses(section):
            refuse_unused(config, section, f"without the reward {section}")
    if not (agent or reward.uses("code_tests") or reward.uses("auto")):
        refuse_unused(config, "sandbox", "where nothing runs a model's code")
