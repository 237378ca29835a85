import math
import statistics

import pytest
import torch
from algos_batches import call, for_random_batches, per_token, random_batch, take
from torch.testing import assert_close

from treadle import algos

ALL = list(algos.ADVANTAGES)
GROUPED = [name for name in ALL if name not in ("gae", "reinforce_plus_plus", "remax")]


def estimate(name, batch, **options):
    """The advantages; for gae, stacked on the returns. The discount is 0.5 unless given."""
    result = call(algos.ADVANTAGES[name], batch, {"gamma": 0.5, "lam": 0.8}, options)
    return torch.stack(result) if name == "gae" else result


def outcome_batch(scores, groups, dtype=torch.float32):
    """Rows of unequal lengths, each with its score on its last token."""
    batch = {
        name: x.to(dtype) if x.is_floating_point() else x for name, x in random_batch(0, len(scores)).items()
    }
    scores = torch.tensor(scores, dtype=dtype)
    mask = torch.arange(9) <= torch.arange(len(scores))[:, None] % 9
    rewards = algos.last_token_rewards(scores, mask)
    return batch | {
        "rewards": rewards,
        "mask": mask,
        "groups": torch.tensor(groups),
        "greedy_scores": scores,
        "reward_components": scores.expand(2, -1),
        "values": scores[:, None] * mask,
    }


@pytest.mark.parametrize("name", ["grpo", "grpo_passk", "rloo", "opo", "gpg"])
@for_random_batches
def test_group_estimators_match_a_plain_loop(name, batch):
    mask, groups = batch["mask"], batch["groups"].tolist()
    scores, lengths = (batch["rewards"] * mask).sum(1).tolist(), mask.sum(1).tolist()
    present = [row for row, length in enumerate(lengths) if length]
    peers = {row: [other for other in present if groups[other] == groups[row]] for row in present}
    useful = [row for row in present if len(peers[row]) > 1]
    expected = torch.zeros_like(batch["rewards"])
    for row in useful:
        own, group = scores[row], [scores[peer] for peer in peers[row]]
        others = [scores[peer] for peer in peers[row] if peer != row]
        expected[row, mask[row]] = {
            "grpo": (own - statistics.mean(group)) / (statistics.stdev(group) + 1e-6),
            "grpo_passk": (max(group) - max(others)) / (statistics.stdev(group) + 1e-6),
            "rloo": own - statistics.mean(others),
            "opo": own - statistics.fmean(group, [lengths[peer] for peer in peers[row]]),
            "gpg": (own - statistics.mean(group)) * len(present) / len(useful),
        }[name]
    assert_close(estimate(name, batch), expected)


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.99, 0.95), (0.5, 0), (0, 1)])
@pytest.mark.parametrize("ragged", [False, True])
def test_gae_matches_a_plain_loop_on_long_rows(gamma, lam, ragged):
    batch = random_batch(1, rows=4, tokens=333, ragged=ragged)
    expected = torch.zeros_like(batch["values"])
    for row, mask in enumerate(batch["mask"]):
        next_value = advantage = 0.0
        for t in reversed(mask.nonzero().flatten().tolist()):
            reward, value = batch["rewards"][row, t].item(), batch["values"][row, t].item()
            advantage = reward + gamma * next_value - value + gamma * lam * advantage
            expected[row, t], next_value = advantage, value
    advantages, returns = estimate("gae", batch, gamma=gamma, lam=lam, whiten=False)
    assert_close(advantages, expected)
    assert_close(returns, expected + batch["values"] * batch["mask"])


@for_random_batches
def test_token_baseline_matches_a_plain_loop(batch):
    mask, groups, is_weights = batch["mask"], batch["groups"], batch["entropy"] + 0.5
    energy = (1 - 2 * batch["old_logp"].exp() + batch["sum_prob_squared"]) * is_weights**2
    rewards = [row[keep].tolist() for row, keep in zip(batch["rewards"], mask, strict=True)]
    energy = [row[keep].tolist() for row, keep in zip(energy, mask, strict=True)]
    expected = []
    for row in range(len(mask)):
        for t in range(len(rewards[row])):
            peers = [i for i in range(len(mask)) if groups[i] == groups[row] and len(rewards[i]) > t]
            weights = [sum(energy[i][: t + 1]) + 1e-8 for i in peers]
            expected.append(
                sum(rewards[row][t:]) - statistics.fmean([sum(rewards[i][t:]) for i in peers], weights)
            )
    actual = estimate("optimal_token_baseline", batch, is_weights=is_weights)
    assert actual[mask].tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ALL)
@for_random_batches
def test_the_order_of_rows_does_not_matter(name, batch):
    order = batch["win_rates"].argsort()
    assert_close(estimate(name, take(batch, order)), estimate(name, batch)[..., order, :])


@pytest.mark.parametrize("name", ALL)
@for_random_batches
def test_an_empty_row_is_as_good_as_dropped(name, batch):
    batch["mask"][0] = False
    assert_close(estimate(name, batch)[..., 1:, :], estimate(name, take(batch, slice(1, None))))


@pytest.mark.parametrize("name", ALL)
@for_random_batches
def test_an_episode_split_over_two_rows_counts_once(name, batch):
    rows, tokens = batch["mask"].shape
    source = torch.cat([torch.arange(rows), torch.arange(0, rows, 2)])  # Every other row goes on later.
    split = take(batch, source) | {"episodes": -3 * source}
    early = torch.arange(tokens) < tokens // 2
    split["mask"][:rows:2] &= early
    split["mask"][rows:] &= ~early
    split["reward_components"][:, :rows:2] = 0

    whole = estimate(name, batch)
    assert_close(torch.zeros_like(whole).index_add(-2, source, estimate(name, split)), whole)


def test_an_episode_may_not_span_two_groups():
    with pytest.raises(ValueError, match="episodes has one id in two groups"):
        estimate("grpo", outcome_batch([0, 1], [0, 1]), episodes=torch.tensor([5, 5]))


@pytest.mark.parametrize("name", ALL)
@for_random_batches
def test_tool_output_changes_no_action(name, batch):
    rows, tokens = batch["mask"].shape
    # Each row gets four tokens of tool output, at places of its own and at its end.
    places = torch.rand(rows, tokens + 3, generator=torch.Generator().manual_seed(0)).argsort(1)
    places = places[:, :tokens].sort(1).values
    longer = dict(batch)
    for key in per_token(batch):
        if batch[key].dim() == 2:
            filler = math.nan if batch[key].is_floating_point() else False
            longer[key] = batch[key].new_full((rows, tokens + 4), filler).scatter(1, places, batch[key])
    assert_close(estimate(name, longer)[..., longer["mask"]], estimate(name, batch)[..., batch["mask"]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_equal_rewards_give_exactly_zero(name, dtype):
    for rows, score in [(8, 0.2), (7, 0.1), (13, -1e6 / 3)]:
        advantages = estimate(name, outcome_batch([score] * rows, [4] * rows, dtype), gamma=1)
        assert not (advantages[0] if name == "gae" else advantages).any()


@pytest.mark.parametrize("name", GROUPED)
def test_a_group_of_one_gets_zero(name):
    assert not estimate(name, outcome_batch([0, 1e6, 1], [0, 1, 0]), whiten=False)[1].any()


@pytest.mark.parametrize("outlier", [1e-7, 1e9])
@pytest.mark.parametrize("name", ALL)
def test_one_outlier_stays_bounded(name, outlier):
    batch = outcome_batch([0] * 7 + [outlier], [0] * 8)
    advantages = estimate(name, batch)[0] if name == "gae" else estimate(name, batch)
    keeps_scale = name in ("gpg", "opo", "remax", "rloo") or name.endswith("token_baseline")
    assert advantages.abs().max() <= (outlier * 1.001 if keeps_scale else batch["mask"].sum().sqrt())


def test_gpg_makes_up_for_groups_that_are_all_right():
    batch = outcome_batch([1, 1, 1, 0], [0, 0, 1, 1])
    assert estimate("gpg", batch)[:, 0].tolist() == [0, 0, 1, -1]


@for_random_batches
def test_whiten_standardises_under_the_mask(batch):
    batch["mask"][:2, 0] = True
    values = batch["values"][batch["mask"]]
    expected = (values - values.mean()) / (values.var() + 1e-8).sqrt()
    assert_close(algos.whiten(batch["values"], batch["mask"])[batch["mask"]], expected)
