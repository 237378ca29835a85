"""`treadle ppo`: its config and its loop."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle import trainer
from treadle.trainer.calling import as_function


@dataclass(frozen=True, kw_only=True)
class Config(trainer.Config):
    algorithm: trainer.AlgorithmOptions = field(default_factory=trainer.AlgorithmOptions)
    correction: trainer.CorrectionOptions = field(default_factory=trainer.CorrectionOptions)
    actor: trainer.ActorOptions = field(default_factory=trainer.ActorOptions)
    critic: trainer.CriticOptions = field(default_factory=trainer.CriticOptions)
    reference: trainer.ReferenceOptions = field(default_factory=trainer.ReferenceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        trainer.check_objective(self.objective(), self)

    def objective(self) -> trainer.Objective:
        return trainer.Objective.of(self)


@trainer.restarting
async def train(config: Config) -> None:
    """Trains a language model on a reward, with GRPO, PPO or their kin."""
    objective = config.objective()
    async with trainer.open_run(config, objective.needs) as run:
        trainer.check_warmup(config, len(run.inputs.train))
        run.keep("objective", objective)
        reference = await run.engine("reference", config.reference) if objective.needs_reference else None
        critic = await run.engine("critic", config.critic) if objective.needs_critic else None
        actor = await run.engine("actor", config.actor)

        async for batch in run.batches(actor):
            if objective.step_outputs:
                batch.update(await actor.infer(batch, objective.step_outputs))
            if reference:
                batch.set_flat("ref_logp", (await reference.infer(batch, ["logp"])).flat("logp"))
            if critic:
                batch.set_flat("values", (await critic.infer(batch, ["value"])).flat("value"))
            batch, metrics = objective.with_advantages(batch, run.seed)
            run.log(metrics)
            size, epochs = config.actor.minibatch, config.actor.epochs
            for part in batch.minibatches(size, epochs, seed=run.seed, together="groups"):
                if objective.part_outputs:
                    part.update(await actor.infer(part, objective.part_outputs))
                part = objective.with_loss_weights(part)
                if run.step > config.algorithm.critic_warmup:
                    moving = part if config.actor.router_aux_coef else objective.for_actor(part)
                    run.log(await actor.update(moving, objective.actor_loss))
                if critic:
                    run.log(await critic.update(part, objective.critic_loss(config.critic.clip)))


run = as_function(Config, train)


def main(argv: Sequence[str] | None = None) -> None:
    sibling = f"{__package__}.distill" if __package__ else "distill"  # the latter when run by its path
    trainer.run_command("ppo", Config, train, argv, verl_distills=lambda: importlib.import_module(sibling))


if __name__ == "__main__":
    main()
