"""`treadle ppo`: its config and its loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle import trainer
from treadle.protocol import UserError


@dataclass(frozen=True, kw_only=True)
class Config(trainer.Config):
    algorithm: trainer.AlgorithmOptions = field(default_factory=trainer.AlgorithmOptions)
    actor: trainer.ActorOptions = field(default_factory=trainer.ActorOptions)
    critic: trainer.CriticOptions = field(default_factory=trainer.CriticOptions)
    reference: trainer.ReferenceOptions = field(default_factory=trainer.ReferenceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = f"with algorithm.advantage={self.algorithm.advantage}"
        if self.has_critic:
            trainer.refuse_unused(self, "algorithm", unused, "divide_by_std")
        else:
            trainer.refuse_unused(self, "algorithm", unused, "gamma", "lam")
            trainer.refuse_unused(self, "critic", unused)
            if self.rollout.n == 1:
                raise UserError("rollout.n: grpo compares the responses to a prompt, so it needs 2 or more.")
        if not self.algorithm.kl_coef:
            trainer.refuse_unused(self, "algorithm", "without algorithm.kl_coef", "kl_estimator")
            trainer.refuse_unused(self, "reference", "without algorithm.kl_coef")

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def on_policy(self) -> bool:
        """Whether a step is one update."""
        prompts = self.run.prompts_per_step
        return self.actor.epochs == 1 and (self.actor.minibatch or prompts) >= prompts


async def train(config: Config) -> None:
    """Trains a language model on a reward, with GRPO or PPO."""
    algorithm = config.algorithm
    policy_loss = trainer.policy_loss(algorithm, on_policy=config.on_policy)
    critic_loss = trainer.critic_loss(config.critic)

    async with trainer.open_run(config) as run:
        reference = await run.engine("reference", config.reference) if algorithm.kl_coef else None
        critic = await run.engine("critic", config.critic) if config.has_critic else None
        actor = await run.engine("actor", config.actor)

        async for batch in run.batches(actor):
            if not config.on_policy:
                batch["old_logp"] = (await actor.infer(batch, ["logp"]))["logp"]
            if reference:
                batch["ref_logp"] = (await reference.infer(batch, ["logp"]))["logp"]
            if critic:
                batch["old_value"] = (await critic.infer(batch, ["value"]))["value"]
            batch = trainer.with_advantages(batch, algorithm)
            parts = batch.minibatches(
                config.actor.minibatch, config.actor.epochs, seed=run.seed, together="group"
            )
            for part in parts:
                part = trainer.with_loss_weights(part, algorithm)
                run.log(await actor.update(trainer.for_actor(part, algorithm), policy_loss))
                if critic:
                    run.log(await critic.update(part, critic_loss))


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("ppo", Config, train, argv)


if __name__ == "__main__":
    main()
