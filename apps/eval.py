"""`treadle eval`: its configs and its steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from treadle import trainer
from treadle.trainer.evaluation import EvalOptions, FileConfig, Report, scored_rows, written_rows
from treadle.trainer.generation import GenerationConfig, write_generations


@dataclass(frozen=True, kw_only=True)
class ModelConfig(GenerationConfig):
    """The responses are sampled."""

    needs_reward = True

    eval: EvalOptions = field(default_factory=EvalOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eval.check_samples(self.rollout.n, "rollout.n")


@dataclass(frozen=True, kw_only=True)
class Config(FileConfig):
    """The responses are in the data."""

    forms: ClassVar = {"model": ModelConfig, "rollout": ModelConfig}


async def evaluate(config: Config | ModelConfig) -> None:
    """Gives mean@k, pass@k and majority vote, of a model or, without `model`, of a file of responses."""
    report = Report(config)
    if isinstance(config, ModelConfig):
        await trainer.restarting(write_generations)(config)
        written_rows(config.output, report.add)
    else:
        await scored_rows(config, report.add)
    report.write()


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("eval", Config, evaluate, argv)


if __name__ == "__main__":
    main()
