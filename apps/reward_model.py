"""`treadle reward_model`: its config and its loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle import trainer
from treadle.protocol import DataProto, Metrics
from treadle.trainer.calling import as_function


@dataclass(frozen=True, kw_only=True)
class Config(trainer.ExampleConfig):
    command = "reward_model"
    classifies = True

    data: trainer.PairOptions
    preference: trainer.RankingOptions = field(default_factory=trainer.RankingOptions)
    actor: trainer.FineTuneOptions = field(default_factory=trainer.FineTuneOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        reason = "on a reward model, which reads a chat as its exported template alone writes it"
        trainer.refuse_unused(self, "data", reason, "raw_text", "chat_template_kwargs")


@trainer.restarting
async def train(config: Config) -> None:
    """Trains a classifier to score the chosen response of each pair above the rejected one."""
    loss = config.preference.as_loss()
    async with trainer.open_examples(config) as run:
        model = await run.engine("reward_model", config.actor, head="score")

        async def held_out(batch: DataProto) -> Metrics:
            return await model.evaluate(trainer.with_unit_weights(batch, loss), loss)

        async for batch in run.batches(model, trainer.Measure(held_out, "accuracy", rises=True, by_row=True)):
            run.log(await model.update(trainer.with_unit_weights(batch, loss), loss))


run = as_function(Config, train)


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("reward_model", Config, train, argv)


if __name__ == "__main__":
    main()
