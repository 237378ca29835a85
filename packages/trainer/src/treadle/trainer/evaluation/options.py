"""What is measured, and the config for responses that are in a file."""

from dataclasses import dataclass, field
from pathlib import Path

from treadle.protocol import UserError, option
from treadle.rollout import ClassifierOptions, JudgeOptions, RewardOptions, SandboxOptions
from treadle.trainer.config import refuse_unused
from treadle.trainer.config.data import Sources
from treadle.trainer.config.options import refuse_unused_by_reward


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What is measured."""

    to: Path | None = option(None, "The JSON file for the figures; null is eval.json in run.dir.", path=True)
    k: tuple[int, ...] = option((), "Each k of pass@k; by default 1, the powers of 4, and all the samples.")
    figure: str = option("score", "The entry of the reward that is measured, such as acc.", min_length=1)
    threshold: float = option(1.0, "A response is right if that entry is at least this.")
    failed_score: float | None = option(None, "What a failed reward counts as; null leaves its response out.")
    confidence: float = option(0.95, "The level of the intervals.", gt=0, lt=1)

    def __post_init__(self) -> None:
        if self.k and min(self.k) < 1:
            raise UserError("eval.k: each must be 1 or more.")

    def check_samples(self, count: int, where: str) -> None:
        if self.k and max(self.k) > count:
            raise UserError(f"eval.k: pass@{max(self.k)} needs as many responses, and {where} has {count}.")


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    """The rows with the responses."""

    val: Sources = option(
        ...,
        "A file, URL or hub id, or a list of them: the prompts, or without model the responses.",
        path=True,
    )
    responses_key: str = option("responses", "Without model: the column with a response, or a list of them.")
    prompt_key: str = option("prompt", "The column with the text or the chat messages.")
    answer_key: str | None = option(
        None, "The column with the answer; null is reward_model.ground_truth, else answer."
    )


@dataclass(frozen=True, kw_only=True)
class FolderOptions:
    """Where the outputs go."""

    dir: Path = option(Path("runs/default"), "The folder for the outputs that no other key places.")


@dataclass(frozen=True, kw_only=True)
class FileConfig:
    """With `reward.function` the responses are scored, and without it the file's own rewards are read."""

    data: ResponseOptions
    eval: EvalOptions = field(default_factory=EvalOptions)
    reward: RewardOptions = field(default_factory=RewardOptions)
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)
    judge: JudgeOptions = field(default_factory=JudgeOptions)
    classifier: ClassifierOptions = field(default_factory=ClassifierOptions)
    run: FolderOptions = field(default_factory=FolderOptions)

    def __post_init__(self) -> None:
        if not self.data.val:
            raise UserError("data.val: name at least one file or hub id.")
        refuse_unused_by_reward(self, agent=False)
        if not self.reward.functions:
            refuse_unused(self, "data", "without reward.function", "prompt_key", "answer_key")
