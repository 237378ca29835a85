"""What the vectors do not cover, against plain Python."""

import math
from statistics import fmean, pstdev

import pytest
import torch
from algos_batches import call, for_random_batches, random_batch, take
from torch.testing import assert_close

from treadle import algos


def rows_of(batch, name):
    return [row[keep].tolist() for row, keep in zip(batch[name], batch["mask"], strict=True)]


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize("name", algos.POLICY_LOSSES)
def test_on_policy_every_loss_has_the_policy_gradient(name):
    batch = random_batch(0)
    logp, mask = batch["logp"].requires_grad_(), batch["mask"]
    advantages = batch["greedy_scores"][:, None].expand_as(logp)
    terms = call(
        algos.POLICY_LOSSES[name], batch, old_logp=logp, advantages=advantages, selected=mask & False
    )
    assert_close(torch.autograd.grad(terms.loss.sum(), logp)[0], -advantages * mask)
    assert not any(metric.any() or metric.requires_grad for metric in terms.metrics.values())


def test_clip_metrics_mark_the_tokens_without_a_gradient():
    logp = torch.tensor([[0.5, 1.1, 1.5, 0.5, 1.5, 4.0]]).log().requires_grad_()
    advantages = torch.tensor([[1.0, 1, 1, -1, -1, -1]])
    loss, metrics = algos.clipped_loss(logp, torch.zeros(1, 6), advantages, torch.ones(1, 6))
    assert metrics["pg_clipfrac"].tolist() == [[0, 0, 1, 1, 0, 0]]
    assert metrics["pg_clipfrac_lower"].tolist() == [[0, 0, 0, 0, 0, 1]]
    assert_close(torch.autograd.grad(loss.sum(), logp)[0], torch.tensor([[-0.5, -1.1, 0, 0, 1.5, 0]]))


def test_top_entropy_tokens_may_all_lie_in_one_part_of_the_batch():
    entropy = torch.arange(20.0).view(4, 5)
    selected = algos.select_top_entropy(entropy, torch.ones(4, 5), fraction=0.25)
    assert selected.sum(1).tolist() == [0, 0, 0, 5]


@pytest.mark.parametrize("select", [algos.select_top_entropy, algos.select_kl_cov])
@for_random_batches
def test_a_selection_is_the_top_of_the_whole_batch_in_any_order(select, batch):
    batch["mask"][0, 0] = True
    mask, order = batch["mask"], batch["win_rates"].argsort()
    logp, advantages = batch["logp"][mask], batch["advantages"][mask]
    covariance = (logp - logp.mean()) * (advantages - advantages.mean())
    keys = (covariance if select is algos.select_kl_cov else batch["entropy"][mask]).tolist()
    quota = max(1, int(0.3 * len(keys)))
    for rows in (slice(None), order):
        selected = torch.zeros_like(mask)
        selected[rows] = call(select, take(batch, rows), fraction=0.3)
        chosen = [key for key, keep in zip(keys, selected[mask], strict=True) if keep]
        assert sorted(chosen) == sorted(keys)[-quota:]


def test_clip_cov_draws_its_quota_from_the_eligible_tokens():
    batch = random_batch(0, 20, 20) | {"cov_low": 0.0}
    eligible = call(algos.select_clip_cov, batch, fraction=1.0)
    first, again, other = (
        call(algos.select_clip_cov, batch, fraction=0.05, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert first.sum() == int(0.05 * batch["mask"].sum()) < eligible.sum()
    assert not (first & ~eligible).any()
    assert first.equal(again)
    assert not first.equal(other)


@for_random_batches
def test_mismatch(batch):
    batch["mask"][0, 0] = True
    pairs = [
        pair
        for pair in zip(rows_of(batch, "old_logp"), rows_of(batch, "rollout_logp"), strict=True)
        if pair[0]
    ]
    logs = [a - b for old, rollout in pairs for a, b in zip(old, rollout, strict=True)]
    gaps = [fmean(rollout) - fmean(old) for old, rollout in pairs]
    weights = [min(math.exp(x), 2) for x in logs]
    kept = [row for row in rows_of(batch, "selected") if row]
    expected = {
        "kl": -fmean(logs),
        "k3_kl": fmean(math.exp(x) - 1 - x for x in logs),
        "chi2_token": fmean(math.exp(2 * x) for x in logs) - 1,
        "chi2_seq": fmean(math.exp(2 * (sum(old) - sum(rollout))) for old, rollout in pairs) - 1,
        "training_ppl": fmean(math.exp(-fmean(old)) for old, _ in pairs),
        "training_log_ppl": fmean(-fmean(old) for old, _ in pairs),
        "rollout_ppl": fmean(math.exp(-fmean(rollout)) for _, rollout in pairs),
        "rollout_log_ppl": fmean(-fmean(rollout) for _, rollout in pairs),
        "ppl_ratio": fmean(map(math.exp, gaps)),
        "log_ppl_diff": fmean(gaps),
        "log_ppl_abs_diff": fmean(map(abs, gaps)),
        "log_ppl_diff_max": max(gaps),
        "log_ppl_diff_min": min(gaps),
        "rollout_is_mean": fmean(weights),
        "rollout_is_std": pstdev(weights),
        "rollout_is_max": max(weights),
        "rollout_is_min": min(weights),
        "rollout_is_eff_sample_size": fmean(weights) ** 2 / fmean(w * w for w in weights),
        "rollout_rs_masked_fraction": fmean(not keep for row in kept for keep in row),
        "rollout_rs_seq_masked_fraction": fmean(not all(row) for row in kept),
    }
    actual = call(
        algos.mismatch, batch, is_weights=call(algos.importance_weights, batch), kept=batch["selected"]
    )
    assert {name.removeprefix("rollout_corr/"): x.item() for name, x in actual.items()} == pytest.approx(
        expected
    )


def test_a_score_goes_on_the_last_action():
    mask = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
    rewards = algos.last_token_rewards(torch.tensor([2, 3, 4]), mask)
    assert rewards.tolist() == [[0, 0, 2, 0], [0, 0, 0, 0], [0, 0, 0, 4]]


def test_kl_in_the_reward():
    mask = torch.tensor([[1, 1], [1, 0], [0, 0]])
    ref_logp = -torch.tensor([[1.0, 3], [6, 9], [9, 9]])
    rewards, observed = algos.kl_in_reward(torch.ones(3, 2), torch.zeros(3, 2), ref_logp, mask, kl_coef=0.5)
    assert rewards.tolist() == [[0.5, -0.5], [-2, 0], [0, 0]]
    assert observed == (2 + 6) / 2


@pytest.mark.parametrize(
    ("observed", "rows", "factor"),
    [(0.1, 10, 1), (0.11, 10, 1.01), (9, 10, 1.02), (0, 10, 0.98), (0, 9999, 0.8)],
)
def test_the_kl_coefficient_moves_towards_its_target(observed, rows, factor):
    assert algos.adapt_kl_coef(2.0, observed, rows, target=0.1, horizon=100) == pytest.approx(2 * factor)


def test_overlong_penalty_ramps_over_the_buffer():
    penalty = algos.overlong_penalty(torch.tensor([0, 6, 7, 10, 99]), max_tokens=10, buffer=4, factor=2)
    assert penalty.tolist() == [0, 0, -0.5, -2, -2]


def test_group_filter_keeps_groups_whose_episodes_differ():
    scores, groups = torch.tensor([0.2, 1, 0.2, 0, 5, 0, 1, 1]), torch.tensor([7, -1, 7, -1, 3, 9, 9, 9])
    assert algos.group_filter(scores, groups).tolist() == [0, 1, 0, 1, 0, 1, 1, 1]
    episodes = torch.tensor([0, 1, 2, 3, 4, 5, 6, 5])
    assert algos.group_filter(scores, groups, episodes).tolist() == [0, 1, 0, 1, 0, 0, 0, 0]
    assert algos.group_filter(scores[:0], groups[:0]).tolist() == []


@pytest.mark.parametrize(
    ("method", "odds"), [("pow", [4, 0, 1, 9]), ("max_min", [1, 0, 0, 1]), ("max_random", [1, 1, 1, 4])]
)
def test_pf_ppo_draws_rows_at_the_stated_odds(method, odds):
    scores = torch.tensor([-2.0, 0, 1, 3]).repeat(5000)
    rows = algos.pf_ppo_resample(scores, torch.Generator().manual_seed(0), method=method)
    assert_close((rows % 4).bincount() / len(scores), torch.tensor(odds) / sum(odds), atol=0.015, rtol=0)
    assert len(algos.pf_ppo_resample(torch.zeros(3), method=method)) == 3
    assert len(algos.pf_ppo_resample(torch.zeros(0), method=method)) == 0


@for_random_batches
def test_preference_losses(batch):
    batch["mask"][:, 0] = True
    logs = rows_of(batch | {"log_ratio": batch["logp"] - batch["ref_logp"]}, "log_ratio")
    gaps = [sum(a) - sum(b) for a, b in zip(logs[::2], logs[1::2], strict=True)]
    mean_gaps = [fmean(a) - fmean(b) for a, b in zip(logs[::2], logs[1::2], strict=True)]

    dpo = call(algos.dpo_loss, batch, beta=0.5, label_smoothing=0.1)
    assert dpo.loss.tolist() == pytest.approx([0.9 * softplus(-x / 2) + 0.1 * softplus(x / 2) for x in gaps])
    assert dpo.metrics["accuracy"].tolist() == [x > 0 for x in gaps]
    for average, expected in [(False, gaps), (True, mean_gaps)]:
        ipo = call(algos.ipo_loss, batch, beta=0.25, average=average)
        assert ipo.loss.tolist() == pytest.approx([(x - 2) ** 2 for x in expected])
    expected = [
        (sum(row) - 3 * (p - 0.5)) ** 2 for row, p in zip(logs, batch["win_rates"].tolist(), strict=True)
    ]
    assert call(algos.sppo_loss, batch, eta=3).loss.tolist() == pytest.approx(expected)


def test_bradley_terry():
    terms = algos.bradley_terry_loss(torch.tensor([2.0, 1, -500, 500]), margin=0.5, center_coef=0.1)
    assert terms.loss.tolist() == pytest.approx([softplus(-0.5) + 0.9, 1000.5])
    assert terms.metrics["accuracy"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="scores has 3 rows"):
        algos.bradley_terry_loss(torch.zeros(3))


def test_distillation_on_samples_has_the_gradient_of_the_reverse_kl_in_expectation():
    logits = torch.tensor([[0.3, -1.0, 2.0, 0.0]], requires_grad=True)
    logp, teacher = logits.log_softmax(1), torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    exact = (logp.exp() * (logp - teacher)).sum()
    sampled = (logp.exp().detach() * algos.distillation_loss(logp, teacher, torch.ones(1, 4)).loss).sum()
    assert_close(sampled, exact)
    assert_close(torch.autograd.grad(sampled, logits, retain_graph=True), torch.autograd.grad(exact, logits))


@pytest.mark.parametrize("tail", ["lump", "renormalize", "drop"])
@pytest.mark.parametrize("divergence", ["forward", "reverse", "jsd"])
def test_topk_distillation(divergence, tail):
    def complete(p):
        return {"lump": [*p, 1 - sum(p)], "renormalize": [x / sum(p) for x in p], "drop": p}[tail]

    def kl(p, q):
        return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))

    student, teacher = [0.1, 0.4, 0.2], [0.6, 0.2, 0.1]
    q, p = complete(student), complete(teacher)
    m = [0.3 * a + 0.7 * b for a, b in zip(p, q, strict=True)]
    expected = {"forward": kl(p, q), "reverse": kl(q, p), "jsd": 0.3 * kl(p, m) + 0.7 * kl(q, m)}[divergence]

    # The fourth candidate is padding.
    log_q, log_p = (torch.tensor([[[*x, 0]]], dtype=torch.float64).log() for x in (student, teacher))
    loss, metrics = algos.topk_distillation_loss(
        log_q.requires_grad_(), log_p, torch.ones(1, 1), divergence=divergence, beta=0.3, tail=tail
    )
    assert [loss.item(), *(x.item() for x in metrics.values())] == pytest.approx([expected, 0.7, 0.9])
    assert torch.autograd.grad(loss.sum(), log_q)[0].isfinite().all()


def test_topk_distillation_over_the_whole_vocabulary_is_the_exact_kl():
    logits = torch.randn(2, 3, 4, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    log_q, log_p = logits[0].log_softmax(2), logits[1].detach().log_softmax(2)
    exact = (log_p.exp() * (log_p - log_q)).sum()
    loss = algos.topk_distillation_loss(log_q, log_p, torch.ones(3, 4)).loss.sum()
    assert_close(loss, exact)
    assert_close(torch.autograd.grad(loss, logits, retain_graph=True), torch.autograd.grad(exact, logits))
