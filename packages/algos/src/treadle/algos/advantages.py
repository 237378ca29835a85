"""Advantage estimators: how much better than expected each action turned out.

Each gives `[rows, tokens]` without a gradient, zero outside the mask. They share these arguments:

    rewards: `[rows, tokens]`. Only those under the mask count, so a score belongs on the last action.
    mask: `[rows, tokens]`, non-zero for actions. Its holes, such as tool output, take no time.
    groups: `[rows]`, equal for rows that answer the same prompt; any integers, in any order.
    episodes: `[rows]`, equal for rows that make up one episode. They act as one long row, joined in the
        order of the batch, so their rewards add up: give an episode's score once, in its last row.

`R_i` is the sum of the rewards of episode `i`, and `G_t` that of the rewards from step `t` on. Means and
deviations are over a group. Equal rewards in a group, and so a group of one, give exactly zero. An
episode with no action is left out of its group.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.algos import masking
from treadle.algos.grouping import Groups
from treadle.algos.masking import check_choice, check_layout, check_range, check_shape, masked, precise
from treadle.algos.timeline import Timeline, discounted_sum

Counted = Literal["advantages", "rewards"]


@torch.no_grad()
def grpo(
    rewards: Tensor,
    mask: Tensor,
    groups: Tensor,
    episodes: Tensor | None = None,
    *,
    divide_by_std: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """GRPO (Shao et al. 2024, arXiv:2402.03300): each reward against the others for the same prompt.

        A_i = (R_i - mean(R)) / (std(R) + eps)

    Dr. GRPO (Liu et al. 2025, arXiv:2503.20783) does not divide.

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
    """
    group, scores, spread = _outcomes(rewards, mask, groups, episodes)
    scale = group.std(scores) + eps if divide_by_std else 1
    return spread(group.centre(scores) / scale)


@torch.no_grad()
def grpo_passk(
    rewards: Tensor,
    mask: Tensor,
    groups: Tensor,
    episodes: Tensor | None = None,
    *,
    divide_by_std: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """Pass@k (Tang et al. 2025, arXiv:2503.19595): what an episode adds to the best reward of its group.

        A_i = (max(R) - max(R_j for j != i)) / (std(R) + eps)

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
    """
    group, scores, spread = _outcomes(rewards, mask, groups, episodes)
    lead = (group.max(scores) - group.max_of_others(scores)).where(group.size > 1, 0)
    scale = group.std(scores) + eps if divide_by_std else 1
    return spread(lead / scale)


@torch.no_grad()
def rloo(rewards: Tensor, mask: Tensor, groups: Tensor, episodes: Tensor | None = None) -> Tensor:
    """RLOO (Ahmadian et al. 2024, arXiv:2402.14740): each reward less the mean of the others.

        A_i = R_i - mean(R_j for j != i)

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
    """
    group, scores, spread = _outcomes(rewards, mask, groups, episodes)
    return spread(group.centre(scores) * group.size / (group.size - 1).clamp(min=1))


@torch.no_grad()
def opo(rewards: Tensor, mask: Tensor, groups: Tensor, episodes: Tensor | None = None) -> Tensor:
    """OPO (Hao et al. 2025, arXiv:2505.23585): the baseline weighs each episode by its length `n`.

        A_i = R_i - sum(n * R) / sum(n)

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
    """
    group, scores, spread = _outcomes(rewards, mask, groups, episodes)
    lengths = group.total(mask.bool().sum(1, dtype=torch.int32))
    return spread(group.centre(scores, lengths))


@torch.no_grad()
def gpg(
    rewards: Tensor,
    mask: Tensor,
    groups: Tensor,
    episodes: Tensor | None = None,
    *,
    count: Counted = "advantages",
) -> Tensor:
    """GPG (Chu et al. 2025, arXiv:2504.02546): scales up the batch to make up for groups without signal.

        A_i = (R_i - mean(R)) * episodes / useful episodes

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
        count: an episode is useful if its group has any non-zero `advantages`, or else, as in verl, if
            its own `rewards` are not zero.
    """
    check_choice(Counted, count=count)
    group, scores, spread = _outcomes(rewards, mask, groups, episodes)
    centred = group.centre(scores)
    useful = group.max(centred) if count == "advantages" else scores
    return spread(centred * group.present.sum() / useful.count_nonzero().clamp(min=1))


@torch.no_grad()
def gdpo(
    rewards: Tensor,
    mask: Tensor,
    groups: Tensor,
    reward_components: Tensor,
    episodes: Tensor | None = None,
    *,
    weights: tuple[float, ...] | None = None,
    divide_by_std: bool = True,
    eps: float = 1e-6,
    whiten: bool = True,
) -> Tensor:
    """GDPO (Liu et al. 2026, arXiv:2601.05242): GRPO on each part `k` of the reward, so none drowns another.

        A_i = whiten(sum_k weights_k * (R_ki - mean(R_k)) / (std(R_k) + eps))

    Args:
        rewards, mask: `[rows, tokens]`. The parts replace `rewards`, whose values are not read.
        groups, episodes: `[rows]`.
        reward_components: `[parts, rows]`. Like rewards, they add up over the rows of an episode.
        weights: one for each part; by default all are 1.
    """
    (mask,) = masked(mask)
    check_shape(mask.shape, "[rows, tokens]", rewards=rewards)
    check_layout("[parts, rows]", reward_components=reward_components)
    parts = len(reward_components)
    check_shape((parts, len(mask)), "[parts, rows]", reward_components=reward_components)
    weights = (1.0,) * parts if weights is None else weights
    if len(weights) != parts:
        raise ValueError(f"weights has {len(weights)} entries, but reward_components has {parts} parts")

    group = Groups(groups, episodes, _has_tokens(mask))
    components = group.total(precise(reward_components).T).T.where(group.present, 0)
    mixed = components.new_zeros(components.shape[1])
    for weight, scores in zip(weights, components, strict=True):
        mixed += weight * group.centre(scores) / (group.std(scores) + eps if divide_by_std else 1)
    advantages = mixed[group.episode, None].where(mask, 0)
    return masking.whiten(advantages, mask) if whiten else advantages


@torch.no_grad()
def reinforce_plus_plus_baseline(
    rewards: Tensor, mask: Tensor, groups: Tensor, episodes: Tensor | None = None, *, whiten: bool = True
) -> Tensor:
    """REINFORCE++-baseline (Hu et al. 2025, arXiv:2501.03262): centred by group, scaled by batch.

        A_i = whiten(R_i - mean(R))

    Args:
        rewards, mask: `[rows, tokens]`.
        groups, episodes: `[rows]`.
    """
    advantages = grpo(rewards, mask, groups, episodes, divide_by_std=False)
    return masking.whiten(advantages, mask) if whiten else advantages


@torch.no_grad()
def reinforce_plus_plus(
    rewards: Tensor, mask: Tensor, episodes: Tensor | None = None, *, gamma: float = 1.0, whiten: bool = True
) -> Tensor:
    """REINFORCE++ (Hu et al. 2025, arXiv:2501.03262): discounted returns, with the batch as the baseline.

        A_t = whiten(sum_k gamma^k * r_{t+k})

    Args:
        rewards, mask: `[rows, tokens]`.
        episodes: `[rows]`.
    """
    check_range(0, 1, gamma=gamma)
    mask, rewards = masked(mask, rewards=rewards)
    time = Timeline(mask, episodes)
    returns = time.unpack(discounted_sum(time.pack(rewards), gamma))
    return masking.whiten(returns, mask) if whiten else returns


@torch.no_grad()
def remax(rewards: Tensor, mask: Tensor, greedy_scores: Tensor, episodes: Tensor | None = None) -> Tensor:
    """ReMax (Li et al. 2023, arXiv:2310.10505): the baseline is the score of the greedy answer.

        A_t = G_t - R_greedy

    Args:
        rewards, mask: `[rows, tokens]`.
        greedy_scores, episodes: `[rows]`. Every row has the whole score of its prompt's greedy answer.
    """
    mask, rewards = masked(mask, rewards=rewards)
    check_shape(mask.shape[:1], "[rows]", greedy_scores=greedy_scores)
    if episodes is None:
        returns = discounted_sum(rewards, 1)  # With no discount, holes need no closing.
    else:
        time = Timeline(mask, episodes)
        returns = time.unpack(discounted_sum(time.pack(rewards), 1))
    return returns.sub_(greedy_scores[:, None]).masked_fill_(~mask, 0)


@torch.no_grad()
def gae(
    rewards: Tensor,
    mask: Tensor,
    values: Tensor,
    episodes: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
    whiten: bool = True,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2015, arXiv:1506.02438).

        A_t = r_t + gamma * V_{t+1} - V_t + gamma * lam * A_{t+1}

    Args:
        rewards, mask, values: `[rows, tokens]`. `values[t]` is of the state before token `t`.
        episodes: `[rows]`.

    Returns:
        The advantages, and the critic's targets `A + V`, which are taken before whitening.
    """
    check_range(0, 1, gamma=gamma, lam=lam)
    mask, rewards, values = masked(mask, rewards=rewards, values=values)
    time = Timeline(mask, episodes)
    packed = time.pack(values)
    errors = time.pack(rewards) - packed
    errors[:, :-1].add_(packed[:, 1:], alpha=gamma)
    advantages = time.unpack(discounted_sum(errors, gamma * lam))
    return masking.whiten(advantages, mask) if whiten else advantages, advantages + values


@torch.no_grad()
def optimal_token_baseline(
    rewards: Tensor,
    mask: Tensor,
    groups: Tensor,
    old_logp: Tensor,
    sum_prob_squared: Tensor,
    episodes: Tensor | None = None,
    is_weights: Tensor | None = None,
    *,
    zero_tail: bool = False,
    eps: float = 1e-8,
) -> Tensor:
    """The optimal token baseline (Li et al. 2026): a baseline for each step, weighted by gradient so far.

        A_t = G_t - sum(W_t * G_t) / sum(W_t),    W_t = eps + sum_{s <= t} (1 - 2 * p_s + sum_v p_sv^2)

    The sums are over the episodes of the group that have a `t`-th action. Each term of `W` is the squared
    norm of the gradient of `log p_s` with respect to the logits.

    Args:
        rewards, mask, old_logp: `[rows, tokens]`.
        groups, episodes: `[rows]`.
        sum_prob_squared: `[rows, tokens]`, the squares of the probabilities, summed over the vocabulary.
        is_weights: `[rows, tokens]`, the importance weights that will scale the gradient, if any.
        zero_tail: as in verl, the steps that only one episode reaches get a baseline of zero. Equal
            rewards then push on the end of the longest episode.
    """
    mask, rewards = masked(mask, rewards=rewards)
    check_shape(
        mask.shape,
        "[rows, tokens]",
        old_logp=old_logp,
        sum_prob_squared=sum_prob_squared,
        is_weights=is_weights,
    )
    energy = precise(old_logp).exp().mul_(-2).add_(1).add_(sum_prob_squared).clamp_(min=0)
    if is_weights is not None:
        energy.mul_(is_weights).mul_(is_weights)
    lengths = mask.sum(1, dtype=torch.int32)
    group, time = Groups(groups, episodes, lengths > 0), Timeline(mask, episodes)
    lengths = group.total(lengths)

    returns = discounted_sum(time.pack(rewards), 1)
    steps = torch.arange(returns.shape[1], dtype=torch.int32, device=mask.device)
    weights = time.pack(energy.masked_fill_(~mask, 0)).cumsum_(1).add_(eps)
    weights.masked_fill_(steps >= lengths[:, None], 0)
    shift = group.max(returns[:, :1].sum(1))[:, None]  # Makes equal returns cancel exactly.
    baseline = group.mean(returns.sub_(shift), weights)
    if zero_tail:
        alone = steps >= group.max_of_others(lengths.float())[:, None]
        torch.where(alone, -shift, baseline, out=baseline)
    return time.unpack(returns.sub_(baseline))


def _outcomes(
    rewards: Tensor, mask: Tensor, groups: Tensor, episodes: Tensor | None
) -> tuple[Groups, Tensor, Callable[[Tensor], Tensor]]:
    """The groups, the `[episodes]` sums of rewards, and a function that puts such values on their tokens."""
    mask, copy = masked(mask, rewards=rewards)
    group = Groups(groups, episodes, _has_tokens(mask))

    def spread(values: Tensor) -> Tensor:
        # On a large batch, fresh memory would cost more than all the arithmetic.
        return torch.where(mask, values[group.episode, None], copy.new_zeros(()), out=copy)

    return group, group.total(copy.sum(1)), spread


def _has_tokens(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).any(1).bool()  # Bytes reduce faster than booleans.


ADVANTAGES: dict[str, Callable[..., Any]] = {
    "gae": gae,
    "gdpo": gdpo,
    "gpg": gpg,
    "grpo": grpo,
    "grpo_passk": grpo_passk,
    "opo": opo,
    "optimal_token_baseline": optimal_token_baseline,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "rloo": rloo,
    "tir_optimal_token_baseline": optimal_token_baseline,  # It always steps over tool output.
}
