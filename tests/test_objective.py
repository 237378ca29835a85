"""The invariants of every loss and estimator, through the objective and the real engine."""

import math
import random

import pytest
import tiny_models
import torch

from treadle import algos
from treadle.engines import Engine, ModelOptions, TrainOptions
from treadle.protocol import DataProto
from treadle.rollout import Transcript
from treadle.trainer import AlgorithmOptions, CorrectionOptions, Needs, Objective
from treadle.trainer.batching import as_batch
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode

LOSS_OPTIONS = {"clip_cov": {"fraction": 0.3, "cov_low": -9.0}, "kl_cov": {"fraction": 0.3}}
AGGREGATIONS = algos.Aggregation.__args__


@pytest.fixture(scope="module")
def engines():
    """They never move, and with no momentum Adam's first moment is the last gradient."""
    model = ModelOptions(path=tiny_models.folder(), dtype="float32")
    options = {"lr": 0.0, "betas": (0.0, 0.9), "grad_clip": None}
    cpu = torch.device("cpu")
    return {
        size: Engine(model, TrainOptions(micro_batch_tokens=size, **options), device=cpu)
        for size in (1, 17, 999)
    }


def make_batch(seed, engine, masked=0.0, *, scores=None):
    """Interleaved groups; lengths 1 and 9 and others; tool output; and `masked` wherever there is no loss."""
    generator = random.Random(seed)
    tokens, masks = [], []
    for row, length in enumerate([1, 9, *(generator.randint(1, 9) for _ in range(5))]):
        tokens.append([5, 6 + row % 2, *generator.choices(range(4, 50), k=length)])
        masks.append([False, False, True, *(generator.random() > 0.25 for _ in range(length - 1))])
    scores = scores or [generator.random() for _ in tokens]
    rows = {"groups": [row % 2 for row in range(7)], "episodes": list(range(7)), "scores": scores}
    batch = DataProto.from_lists({"tokens": tokens, "loss_mask": masks}, rows)
    logp, noise = engine.infer(batch, ["logp"]).flat("logp"), torch.Generator().manual_seed(seed)
    for name in ("logp", "rollout_logp", "ref_logp"):  # `logp` is of the older weights that began the step
        moved = (logp + 0.3 * torch.randn(len(logp), generator=noise)).clamp(max=0)
        batch.set_flat(name, moved.where(batch.flat("loss_mask"), masked))
    return batch


def update(engine, objective, batch, *, skip=True):
    batch, _ = objective.with_advantages(batch[:], seed=0)
    if objective.part_outputs:
        batch.update(engine.infer(batch, objective.part_outputs))
    batch = objective.with_loss_weights(batch)
    metrics = engine.update(objective.for_actor(batch) if skip else batch, objective.actor_loss)
    return torch.cat(
        [state["exp_avg"].flatten() for state in engine.backend.optimizer.state().values()]
    ), metrics


def make_objective(loss="vanilla", correction=None, *, on_policy=False, **options):
    options = AlgorithmOptions(loss=loss, loss_options=LOSS_OPTIONS.get(loss, {}), **options)
    return Objective(options, CorrectionOptions(**correction or {}), on_policy=on_policy, max_tokens=9)


def random_objective(loss, seed):
    generator = random.Random(f"{loss} {seed}")
    corrections = [
        {},
        {"weights": "token", "normalize": True},
        {"weights": "sequence", "reject": {"token_k2": 0.2}},
        {"mode": "bypass", "reject": {"seq_mean_k3": 0.08}},
    ]
    extras = [{}, {"kl_coef": 0.3, "entropy_coef": 0.1}, {"top_entropy": 0.5}]
    aggregation = AGGREGATIONS[seed % len(AGGREGATIONS)]
    return make_objective(
        loss, generator.choice(corrections), aggregation=aggregation, **generator.choice(extras)
    )


def test_the_kl_can_add_up_in_another_way_than_the_policy_s_loss(engines):
    def metrics(**options):
        return update(engines[17], make_objective(kl_coef=0.3, **options), make_batch(0, engines[17]))[1]

    mixed = metrics(aggregation="seq-mean-token-mean", other_aggregation="token-sum")
    assert mixed["pg_loss"] == pytest.approx(metrics(aggregation="seq-mean-token-mean")["pg_loss"])
    assert mixed["kl_loss"] == pytest.approx(metrics(aggregation="token-sum")["kl_loss"])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("loss", algos.POLICY_LOSSES)
def test_neither_the_split_nor_masked_values_nor_an_empty_row_changes_anything(engines, loss, seed):
    objective, batch = random_objective(loss, seed), make_batch(seed, engines[999])
    whole = update(engines[999], objective, batch)
    assert whole[0].norm() > 0
    for size in (1, 17):
        torch.testing.assert_close(update(engines[size], objective, batch), whole, rtol=1e-4, atol=1e-4)
    for masked in (math.nan, -math.inf, 200.0):
        dirty = make_batch(seed, engines[999], masked)
        torch.testing.assert_close(update(engines[999], objective, dirty), whole, rtol=0, atol=0)
    empty = batch[[0]]
    empty.set_flat("loss_mask", empty.flat("loss_mask") & False)
    empty["episodes"] = [99]
    padded = DataProto.concat([batch, empty])
    torch.testing.assert_close(update(engines[999], objective, padded), whole, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", algos.POLICY_LOSSES)
def test_a_fully_masked_batch_has_zero_gradient(engines, loss):
    batch = make_batch(0, engines[999])
    batch.set_flat("loss_mask", batch.flat("loss_mask") & False)
    gradient, metrics = update(engines[999], make_objective(loss, kl_coef=0.1), batch)
    assert not gradient.any()
    assert (metrics["grad_norm"], metrics["skipped_updates"]) == (0, 0)


@pytest.mark.parametrize("extra", [{}, {"kl_coef": 0.2}, {"entropy_coef": 0.2}])
@pytest.mark.parametrize("loss", algos.POLICY_LOSSES)
def test_skipping_groups_without_advantage_leaves_the_gradient_as_it_is(engines, loss, extra):
    objective = make_objective(loss, **extra)
    batch = make_batch(1, engines[999], scores=[0.2, 1.0, 0.2, 0.0, 0.2, 0.3, 0.2])
    skipping, whole = (update(engines[999], objective, batch, skip=skip)[0] for skip in (True, False))
    torch.testing.assert_close(skipping, whole, rtol=1e-4, atol=1e-5)
    prepared, _ = objective.with_advantages(batch, seed=0)
    assert len(objective.for_actor(prepared)) == (7 if extra or loss in ("dro", "kl_cov") else 3)


@pytest.mark.parametrize("correction", [{}, {"preset": "decoupled_seq_is_rs"}])
@pytest.mark.parametrize("loss", algos.POLICY_LOSSES)
def test_on_policy_needs_no_pass_for_the_old_log_probs(engines, loss, correction):
    engine = engines[999]
    skipping, measuring = (make_objective(loss, correction, on_policy=on) for on in (True, False))
    assert (skipping.step_outputs, measuring.step_outputs) == ([], ["logp"])
    batch = make_batch(2, engine)
    batch.update(engine.infer(batch, ["logp"]))
    without = batch.select(*(name for name in (*batch.token_fields, *batch.row_fields) if name != "logp"))
    expected = update(engine, measuring, batch)[0]
    torch.testing.assert_close(update(engine, skipping, without)[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("preset", ["decoupled_token_is", "bypass_ppo_clip", "bypass_pg_is"])
def test_the_gradient_equals_the_papers_formulas_on_plain_transformers(engines, preset):
    batch, model = make_batch(3, engines[999]), tiny_models.plain(tiny_models.folder())
    total = 0
    for row in range(len(batch)):
        one = batch[row]
        tokens, mask = one.flat("tokens"), one.flat("loss_mask")
        policy = torch.distributions.Categorical(logits=model(tokens[None]).logits[0].roll(1, 0)[mask])
        logp = policy.log_prob(tokens[mask])
        old, sampler, reference = (one.flat(name)[mask] for name in ("logp", "rollout_logp", "ref_logp"))
        group = batch["scores"][row % 2 :: 2]
        advantage = (batch["scores"][row] - group.mean()) / (group.std() + 1e-6)
        ratio = (logp - (old if preset == "decoupled_token_is" else sampler)).exp()
        term = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if preset == "decoupled_token_is":
            term = term * (old - sampler).exp().clamp(max=2)
        if preset == "bypass_pg_is":
            term = -ratio.detach().prod().clamp(max=2) * advantage * logp
        kl = (reference - logp).exp() - (reference - logp) - 1
        total += (term + 0.3 * kl - 0.1 * policy.entropy()).sum() / batch.flat("loss_mask").sum()
    total.backward()

    objective = make_objective(correction={"preset": preset}, kl_coef=0.3, entropy_coef=0.1)
    gradient, metrics = update(engines[17], objective, batch)
    assert metrics["loss"] == pytest.approx(total.item(), abs=1e-5)
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=1e-5)


def episode(sampled, score):
    transcript = Transcript([7] * len(sampled), sampled, [-1.0] * len(sampled), [0] * len(sampled))
    return Episode(0, Prompt("here", [7], "set", None, {}, {}), [transcript], "", score, None)


def test_tool_output_changes_no_action_s_return():
    options = AlgorithmOptions(advantage="gae", advantage_options={"gamma": 0.5})
    objective = Objective(options, CorrectionOptions(), on_policy=True, max_tokens=9)
    masks = [[False, True, True, True], [False, True, False, False, True, True, False]]
    batch = as_batch([episode(mask, {"score": 1.0}) for mask in masks], [], Needs())
    batch.set_flat("values", torch.zeros(11))
    batch, _ = objective.with_advantages(batch, seed=0)
    assert batch.where("loss_mask").padded("returns").tolist() == [[0.25, 0.5, 1]] * 2


def test_a_function_gets_each_turn_s_reward_on_its_last_token():
    seen = {}

    def by_turn(turns, turn_rewards):
        seen.update(turns=turns.tolist(), rewards=turn_rewards.tolist())
        return turn_rewards

    objective = make_objective(advantage=by_turn)
    sampled = [False, True, True, False, True, False]
    scores = [{"score": 9.0, "turn_rewards/0": 2.0, "turn_rewards/1": 3.0}, {"score": 9.0}]
    objective.with_advantages(as_batch([episode(sampled, score) for score in scores], [], objective.needs), 0)
    assert seen == {"turns": [[0, 0, 1]] * 2, "rewards": [[0, 2, 3], [0, 0, 9]]}


def test_penalties_reach_the_rewards_and_the_coefficient_adapts():
    objective = make_objective(
        overlong_buffer=4, reward_kl_coef=0.5, reward_kl_target=0.01, reward_kl_horizon=20
    )
    batch = as_batch([episode([False] + [True] * length, {"score": 1.0}) for length in (2, 7)], [], Needs())
    batch.set_flat("logp", torch.full((11,), -1.0))
    batch.set_flat("ref_logp", torch.full((11,), -1.2))
    batch, metrics = objective.with_advantages(batch, seed=0)
    assert batch.padded("rewards").sum(1).tolist() == pytest.approx([1 - 2 * 0.1, 1 - 2 / 4 - 7 * 0.1])
    assert metrics["actor/reward_kl_penalty"] == pytest.approx(0.2)
    assert objective.state() == {"reward_kl_coef": pytest.approx(0.5 * (1 + 0.2 * 2 / 20))}
