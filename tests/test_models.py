"""Whole runs on mixtures of experts, with adapters, and on pictures."""

import pytest
import tiny_models

from treadle.protocol import UserError


def test_a_mixture_of_experts_trains_on_the_samplers_routes(train):
    path = tiny_models.folder("qwen3_moe", spread=0.02)
    keys = ["rollout.router_replay=true", "actor.router_aux_coef=0.01", "algorithm.kl_coef=0.01"]
    for line in train(f"model.path={path}", "data.val=val.jsonl", *keys)[1:]:
        assert line["training/rollout_probs_diff_mean"] < 1e-5
        assert 1 <= line["actor/expert_load_max"] <= 2
        assert 0.9 < line["actor/router_aux_loss"] < 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["rollout.router_replay=true"], "rollout.router_replay: .* no experts"),
        (["actor.router_aux_coef=0.1"], "actor.router_aux_coef: .* no experts"),
        (["rollout.router_replay=true", "rollout.backend=vllm"], "vllm gives treadle no routes"),
    ],
)
def test_keys_that_the_model_or_the_sampler_cannot_follow_are_refused(train, keys, message):
    with pytest.raises(UserError, match=message):
        train(*keys)
