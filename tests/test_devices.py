"""The whole path on each device. The CPU cases also prove these tests where there is no GPU."""

import asyncio
import functools
import json
from pathlib import Path

import pytest
import tiny_models
import torch

from treadle import trainer
from treadle.engines import Engine, ModelOptions, TrainOptions
from treadle.protocol import DataProto, Loss, Request, SameProcess, Sampling
from treadle.rollout import NativeSampler, RewardOptions

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
SUM_OF_LOGP = Loss(lambda given: (given["logp"].sum(), {}), ("logp",))


def as_batch(prompts, responses):
    pairs = list(zip(prompts, responses, strict=True))
    masks = [[False] * len(prompt) + [True] * len(response) for prompt, response in pairs]
    return DataProto.from_lists({"tokens": [[*a, *b] for a, b in pairs], "loss_mask": masks})


def random_batch(rows, length):
    responses = torch.randint(4, 50, (rows, length), generator=torch.Generator().manual_seed(0)).tolist()
    return as_batch([[5, 6, 7 + row % 2] * 4 for row in range(rows)], responses)


def gradient(engine, batch):
    engine.update(batch, SUM_OF_LOGP)
    return torch.cat(
        [state["exp_avg"].flatten().cpu() for state in engine.backend.optimizer.state().values()]
    )


def make_engine(device, family="qwen3", dtype="float32", *, compiled=False, **options):
    model = ModelOptions(path=tiny_models.folder(family, spread=0.05), dtype=dtype, compile=compiled)
    return Engine(model, TrainOptions(grad_clip=None, lr=1e-2, **options), device=torch.device(device))


@DEVICES
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "qwen3_moe", "qwen3_5_text"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
def test_gradients_equal_those_in_float32_on_the_cpu(device, family, dtype, tolerance):
    engine, batch = make_engine(device, family, dtype, micro_batch_tokens=50), random_batch(6, 20)
    assert engine.backend.packs == (family in tiny_models.PACKED)
    expected = gradient(make_engine("cpu", family), batch)
    assert (gradient(engine, batch) - expected).norm() < tolerance * expected.norm()


@DEVICES
@pytest.mark.parametrize(
    ("family", "compiled"),
    [("qwen3", True), ("qwen3", False), ("gemma2", False), ("qwen3_moe", False), ("qwen3_5_text", False)],
)
def test_sampler_and_engine_agree_in_bfloat16_across_updates_and_sleep(device, family, compiled, monkeypatch):
    if device == "cpu":  # traced all the same, without minutes in a C++ compiler
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model = ModelOptions(path=tiny_models.folder(family, spread=0.05), dtype="bfloat16", compile=compiled)
    engine = make_engine(device, family, "bfloat16", compiled=compiled)
    sampler = NativeSampler(model, longest=64, device=torch.device(device))
    requests = [Request([5, 6, 7 + i % 3] * 3, Sampling(max_tokens=5 + i), seed=i) for i in range(37)]

    async def run():
        for version in range(3):
            if version == 2:
                await sampler.sleep()
                await sampler.wake(cache=True)
            weights = engine.manifest(SameProcess())
            engine.send(weights)
            await sampler.load(weights, version)
            completions = await asyncio.gather(*map(sampler.generate, requests))
            batch = as_batch([request.tokens for request in requests], [done.tokens for done in completions])
            scored = engine.infer(batch, ["logp"]).flat("logp")[batch.flat("loss_mask")]
            sampled = torch.tensor([logp for done in completions for logp in done.logp])
            assert (scored - sampled).abs().mean() < 0.02
            engine.update(batch, SUM_OF_LOGP)

    asyncio.run(run())
    if device == "cuda" and family in ("qwen3", "gemma2"):
        assert len(sampler._decoder._graphs._graphs) > 1


@DEVICES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_and_recomputing_change_no_weight(device, dtype, tmp_path):
    plain = make_engine(device, dtype=dtype)
    frugal = make_engine(device, dtype=dtype, recompute=True, offload_optimizer=True, offload_model=True)
    for engine in (plain, frugal):
        engine.update(random_batch(4, 9), SUM_OF_LOGP)
        engine.save(tmp_path)
        engine.update(random_batch(2, 3), SUM_OF_LOGP)
        engine.load(tmp_path)
        engine.update(random_batch(5, 7), SUM_OF_LOGP)
    assert all(weight.is_cpu for weight in frugal.backend.weights().values())
    assert all(state["exp_avg"].is_cpu for state in frugal.backend.optimizer.state().values())
    vectors = [
        torch.cat([w.flatten().float().cpu() for w in e.backend.weights().values()]) for e in (plain, frugal)
    ]
    assert (vectors[0] - vectors[1]).abs().mean() < 1e-4  # a step moves each weight by about 1e-2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_an_update_that_really_runs_out_of_memory_gives_the_same_gradient():
    batch = random_batch(1000, 200)
    expected = gradient(make_engine("cuda", dtype="bfloat16"), batch)
    engine = make_engine("cuda", dtype="bfloat16", micro_batch_tokens=10**6, recompute=False)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 400 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        actual = gradient(engine, batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.backend.memory.token_budget(0) < 10**6
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "device",
    [
        pytest.param(
            "cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is the default")
        ),
        pytest.param("cuda", marks=NEEDS_GPU),
    ],
)
def test_a_tiny_model_learns_a_toy_task_with_default_settings(device, ppo, task, capsys):
    config = ppo.Config(
        model=ModelOptions(path=tiny_models.folder("qwen3", spread=0.02), dtype="bfloat16"),
        data=trainer.DataOptions(train="train.jsonl"),
        reward=RewardOptions(function="score.py:vowels"),
        rollout=trainer.RolloutOptions(backend="native", max_tokens=8),
        actor=trainer.ActorOptions(lr=1e-2),
        run=trainer.RunOptions(dir=Path("run"), steps=25),
    )
    asyncio.run(ppo.train(config))
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert f"on {device}" in capsys.readouterr().out
    assert lines[0]["critic/rewards/mean"] < 0.25 < 0.7 < lines[-1]["critic/rewards/mean"]
    assert max(line["training/rollout_probs_diff_mean"] for line in lines) < 0.01
