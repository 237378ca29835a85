"""`treadle sft`: its config and its loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle import trainer
from treadle.protocol import DataProto, Loss
from treadle.trainer.calling import as_function


@dataclass(frozen=True, kw_only=True)
class Config(trainer.ExampleConfig):
    command = "sft"

    data: trainer.ChatOptions
    actor: trainer.FineTuneOptions = field(default_factory=trainer.FineTuneOptions)


def cross_entropy(given: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    return -(given["logp"].sum(1) * given["token_weight"]).sum(), {}


LOSS = Loss(cross_entropy, ("logp",), ("token_weight",))


def with_weights(batch: DataProto) -> DataProto:
    """Makes the loss the mean over all trained tokens of `batch`, however it is split."""
    batch["token_weight"] = torch.full((len(batch),), 1 / int(batch.flat("loss_mask").sum()))
    return batch


@trainer.restarting
async def train(config: Config) -> None:
    """Trains a language model to imitate the assistant's turns in chats, or the answers to prompts."""
    async with trainer.open_examples(config) as run:
        actor = await run.engine("actor", config.actor)
        held_out = trainer.Measure(lambda batch: actor.evaluate(with_weights(batch), LOSS))
        async for batch in run.batches(actor, held_out):
            run.log(await actor.update(with_weights(batch), LOSS))


run = as_function(Config, train)


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("sft", Config, train, argv)


if __name__ == "__main__":
    main()
