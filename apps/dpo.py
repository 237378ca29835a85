"""`treadle dpo`: its configs and its loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from treadle import trainer
from treadle.protocol import DataProto, Metrics
from treadle.trainer.calling import as_function


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(trainer.Config):
    """The responses are sampled, as in SPIN and SPPO."""

    command = "dpo"
    needs_reward = False

    preference: trainer.OnlinePreferenceOptions = field(default_factory=trainer.OnlinePreferenceOptions)
    actor: trainer.ActorOptions = field(default_factory=trainer.ActorOptions)
    reference: trainer.ReferenceOptions = field(default_factory=trainer.ReferenceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.preference.check(self)


@dataclass(frozen=True, kw_only=True)
class Config(trainer.ExampleConfig):
    """The pairs are in the data."""

    command = "dpo"
    forms: ClassVar = {"rollout": OnlineConfig}

    data: trainer.PairOptions
    preference: trainer.PreferenceOptions = field(default_factory=trainer.PreferenceOptions)
    actor: trainer.ActorOptions = field(default_factory=trainer.ActorOptions)
    reference: trainer.ReferenceOptions = field(default_factory=trainer.ReferenceOptions)


@trainer.restarting
async def train(config: Config | OnlineConfig) -> None:
    """Trains a language model on preferences: pairs in the data, or with `rollout` its own responses."""
    loss = config.preference.as_loss()
    if online := isinstance(config, OnlineConfig):
        needs = trainer.Needs(answers=config.preference.chosen == "answer", bulk=("tokens",))
        opening, fixed = trainer.open_run(config, needs), config.preference.reference == "start"
    else:
        opening, fixed = trainer.open_examples(config), True

    async with opening as run:
        reference = await run.engine("reference", config.reference) if fixed else None
        actor = await run.engine("actor", config.actor)

        async def compared(batch: DataProto) -> DataProto:
            if len(batch := trainer.as_comparisons(batch, loss)):
                batch.set_flat("ref_logp", (await (reference or actor).infer(batch, ["logp"])).flat("logp"))
            return batch

        async def held_out(batch: DataProto) -> Metrics:
            return await actor.evaluate(trainer.with_unit_weights(await compared(batch), loss), loss)

        async for batch in run.batches(actor, None if online else trainer.Measure(held_out, by_row=True)):
            batch = await compared(batch)
            run.log({"training/compared_rows": len(batch)})
            size, epochs = config.actor.minibatch, config.actor.epochs if len(batch) else 0
            for part in batch.minibatches(size, epochs, seed=run.seed, together="groups"):
                run.log(await actor.update(trainer.with_unit_weights(part, loss), loss))


run = as_function(Config, train)


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("dpo", Config, train, argv)


if __name__ == "__main__":
    main()
