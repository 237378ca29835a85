"""`treadle distill`: its config and its loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import trainer
from treadle.protocol import DataProto, Metrics
from treadle.trainer.calling import as_function


@dataclass(frozen=True, kw_only=True)
class Config(trainer.Config):
    command = "distill"
    needs_reward = False

    teacher: trainer.TeacherOptions = field(default_factory=trainer.TeacherOptions)
    distill: trainer.DistillOptions = field(default_factory=trainer.DistillOptions)
    algorithm: trainer.AlgorithmOptions = field(default_factory=trainer.AlgorithmOptions)
    correction: trainer.CorrectionOptions = field(default_factory=trainer.CorrectionOptions)
    actor: trainer.ActorOptions = field(default_factory=trainer.ActorOptions)
    validation: trainer.DistillValidationOptions = field(default_factory=trainer.DistillValidationOptions)

    def __post_init__(self) -> None:
        if self.data.val and self.validation.temperature is None:
            sampled = replace(self.validation, temperature=self.rollout.temperature)
            object.__setattr__(self, "validation", sampled)
        super().__post_init__()
        self.distill.check(self)

    def models_of(self, section: str) -> list[Any]:
        return [*self.teacher.as_models(self.model).values()] if section == "teacher" else [self.model]

    def check_layouts(self) -> None:
        self.teacher.check_models(self.model, self.distill.top_k)
        super().check_layouts()


@trainer.restarting
async def train(config: Config) -> None:
    """Trains a language model on a teacher's probabilities for its own responses, and on any reward."""
    objective = trainer.Objective.of(config)
    loss = config.distill.as_loss(objective.actor_loss if config.has_reward else None)
    needs = replace(objective.needs, bulk=("version",))  # the teachers' tokens pass through the controller
    async with trainer.open_run(config, needs) as run:
        teachers = await trainer.Teachers.start(run, config, config.teacher, config.distill.top_k)
        actor = await run.engine("actor", config.actor)

        async def held_out(batch: DataProto) -> Metrics:
            batch.update(await teachers.infer(batch))
            figures = await actor.evaluate(batch, config.distill.figures())
            return {name: value for name, value in figures.items() if name != "loss"}

        async for batch in run.batches(actor, trainer.Measure(held_out, "teacher_kl")):
            if config.has_reward:
                if objective.step_outputs:
                    batch.update(await actor.infer(batch, objective.step_outputs))
                batch, metrics = objective.with_advantages(batch, run.seed)
                run.log(metrics)
            batch.update(await teachers.infer(batch))
            size, epochs = config.actor.minibatch, config.actor.epochs
            for part in batch.minibatches(size, epochs, seed=run.seed, together="groups"):
                if objective.part_outputs:
                    part.update(await actor.infer(part, objective.part_outputs))
                run.log(await actor.update(objective.with_loss_weights(part), loss))


run = as_function(Config, train)


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("distill", Config, train, argv)


if __name__ == "__main__":
    main()
