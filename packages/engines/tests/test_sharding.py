"""Real gloo ranks, against one rank and plain transformers."""


import pytest
import tiny_models
import torch
import torch.distributed as dist
from rank_pool import RankPool
from test_engine import CPU, WEIGHTED, gradients, make_batch, make_engine, plain_outputs

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions
from treadle.protocol import Loss

VALUED = Loss(
    lambda x: (((x["value"] - 1) ** 2 * x["weight"]).sum(), {"v": x["value"]}), ("value",), ("weight",)
)
CLOSE = {"rtol": 1e-4, "atol": 2e-4}


@pytest.fixture(scope="module")
def pool():
    ranks = RankPool(4)
    yield ranks
    ranks.close()


def join(path, dtype="float32", head="logp", trains=True, **options):
    options = TrainOptions(**{"grad_clip": None} | options) if trains else EngineOptions(**options)
    model = ModelOptions(path=str(path), dtype=dtype)
    return Engine(model, options, head=head, temperature=0.7, device=CPU, distributed=True)


def share(batch, sequence_parallel=1, idle=0):
    """This rank's rows. The first `idle` shares are empty."""
    index, count = (n // sequence_parallel - idle for n in (dist.get_rank(), dist.get_world_size()))
    return batch[index::count] if index >= 0 else batch[:0]


def whole_state(engine):
    """The masters and moments, gathered by torch."""
    state = engine.backend._state(optimizer=True)
    flat = {(name, "master"): value for name, value in state["weights"].items()}
    flat |= {
        (name, key): value for name, values in state["optimizer"].items() for key, value in values.items()
    }
    return {key: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for key, x in flat.items()}


def whole_gradients(engine):
    return {name: 10 * value for (name, key), value in whole_state(engine).items() if key == "exp_avg"}


def sent(engine):
    class Keep:
        def send(self, tensors):
            self.tensors = {name: tensor.clone() for name, tensor in tensors}

    weights = engine.manifest(Keep())
    engine.send(weights)
    assert list(weights.shapes.items()) == [(n, t.shape) for n, t in weights.transport.tensors.items()]
    return weights.transport.tensors


def infer_and_update(_, path, rows, idle, options):
    engine = join(path, **options)
    batch = share(make_batch()[:rows], options.get("sequence_parallel", 1), idle)
    outputs = engine.infer(batch, ["logp", "entropy"])
    metrics = engine.update(batch, WEIGHTED)
    return batch, outputs, metrics, whole_gradients(engine), sent(engine)


@pytest.mark.parametrize(
    ("family", "ranks", "rows", "idle", "options"),
    [
        ("llama", 1, 10, 0, {}),
        *[(family, 2, 10, 0, {"micro_batch_tokens": 24}) for family in tiny_models.FAMILIES],
        *[(family, 2, 10, 0, {"sequence_parallel": 2}) for family in tiny_models.PACKED],
        ("qwen2", 2, 10, 1, {"micro_batch_tokens": 24}),
        ("qwen3_moe", 2, 10, 1, {"recompute": True}),
        ("bloom", 2, 10, 1, {}),
        ("qwen2", 2, 10, 1, {"shard_size": 1}),
        ("llama", 2, 10, 0, {"shard_size": 1, "sequence_parallel": 2, "micro_batch_tokens": 9}),
        ("llama", 2, 10, 0, {"offload_model": True, "offload_optimizer": True}),
        ("qwen3_moe", 3, 10, 0, {"offload_model": True}),  # one rank has none of the four experts
        ("llama", 4, 3, 0, {}),
        ("qwen2", 4, 3, 0, {"shard_size": 2}),
        ("qwen2", 4, 10, 1, {"sequence_parallel": 2, "micro_batch_tokens": 9, "recompute": True}),
        ("qwen3", 4, 10, 0, {"sequence_parallel": 4, "shard_size": 2}),  # it has two key heads
    ],
    ids=str,
)
def test_any_layout_gives_the_outputs_and_gradients_of_plain_transformers(
    pool, family, ranks, rows, idle, options
):
    path, batch = tiny_models.folder(family), make_batch()[:rows]
    results = pool.run(ranks, infer_and_update, path, rows, idle, options)

    model = tiny_models.plain(path)
    logp, entropy = plain_outputs(model, batch, temperature=0.7)
    ((logp + 0.3 * entropy) * batch.flat("weight").nan_to_num()).sum().backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters(prefix="model")}
    _, alone = gradients(make_engine(family, temperature=0.7), batch)
    for own, outputs, metrics, found, weights in results:
        assert len(outputs) == len(own)
        if len(own):
            flat = [outputs.flat("logp"), outputs.flat("entropy")]
            torch.testing.assert_close(flat, plain_outputs(model, own, 0.7), rtol=1e-5, atol=2e-5)
        torch.testing.assert_close(found, expected, **CLOSE)
        assert metrics == results[0][2] == pytest.approx(alone, rel=1e-4)
        torch.testing.assert_close(weights, results[0][4], rtol=0, atol=0)


def train_save_and_export(_, path, dtype, folder, options):
    engine = join(path, dtype, lr=1e-2, **options)
    engine.update(share(make_batch()), WEIGHTED)
    engine.save(f"file://{folder}/saved")
    engine.export(folder / "exported")
    return whole_state(engine), sent(engine)


def resume(_, path, dtype, folder, options):
    engine = join(path, dtype, lr=1e-2, **options)
    engine.load(folder / "saved")
    return whole_state(engine), sent(engine)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "bfloat16"), ("qwen3_moe", "float32"), ("gpt2", "float32")]
)
def test_what_two_ranks_save_or_export_loads_on_one_or_three(pool, family, dtype, tmp_path):
    path = tiny_models.folder(family)
    (state, weights), _ = pool.run(2, train_save_and_export, path, dtype, tmp_path, {})
    alone = make_engine(family, dtype=dtype)
    alone.load(str(tmp_path / "saved"))
    for found in [(whole_state(alone), sent(alone)), *pool.run(3, resume, path, dtype, tmp_path, {})]:
        torch.testing.assert_close(found, (state, weights), rtol=0, atol=0)

    model = tiny_models.plain(tmp_path / "exported")
    exported = {(name, "master"): value for name, value in model.named_parameters(prefix="model")}
    torch.testing.assert_close(exported, {k: v for k, v in state.items() if k[1] == "master"}, rtol=0, atol=0)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family != "qwen3_moe")


def two_critic_steps(_, path, idle, options):
    engine = join(path, head="value", lr=1e-3, **options)
    batch = share(make_batch(), options.get("sequence_parallel", 1), idle)
    return [engine.update(batch, VALUED) for _ in range(2)], whole_gradients(engine)


@pytest.mark.parametrize(
    ("family", "idle", "options"),
    [("llama", 0, {"sequence_parallel": 2}), ("qwen2", 1, {}), ("qwen3_5_text", 0, {})],
    ids=str,
)
def test_a_critic_learns_as_on_one_rank(pool, family, idle, options):
    alone = make_engine(family, TrainOptions(grad_clip=None, lr=1e-3), head="value")
    expected = [alone.update(make_batch(), VALUED) for _ in range(2)]  # the first reaches only the head
    for metrics, found in pool.run(2, two_critic_steps, tiny_models.folder(family), idle, options):
        assert metrics == [pytest.approx(step, rel=1e-4) for step in expected]
        torch.testing.assert_close(found, whole_gradients(alone), **CLOSE)
