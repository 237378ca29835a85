"""An advantage and a loss of one's own. Parameters name their inputs; keyword ones are options."""

from torch import Tensor

from treadle import algos


def by_difficulty(
    rewards: Tensor, mask: Tensor, groups: Tensor, level: Tensor, *, power: float = 1.0
) -> Tensor:
    """GRPO's advantage, scaled by the data's column `level`."""
    return algos.grpo(rewards, mask, groups) * level[:, None] ** power


def curious(
    logp: Tensor, old_logp: Tensor, advantages: Tensor, entropy: Tensor, *, bonus: float = 0.1
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy gradient, with more credit for the tokens at which the model was unsure."""
    extra = (bonus * entropy.detach()).minimum(advantages.abs() / 2)
    return -(logp - old_logp).exp() * (advantages + extra), {"extra_credit": extra}
