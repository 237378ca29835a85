"""Real gloo ranks, against one rank and plain transformers."""

import gc
import itertools
import json
import math
import shutil
import threading
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import tiny_models
import tiny_vision
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_pool import RankPool
from test_engine import (
    CPU,
    PAIRED,
    WEIGHTED,
    gradients,
    imitate,
    make_batch,
    make_engine,
    pair_batch,
    plain_imitation,
    plain_outputs,
    plain_pair_results,
    sent,
)
from test_experts import plain_replay, routed_batch
from test_lora import TIED_HEAD, peft_gradients
from test_score import (
    RANKED,
    pairs,
    plain_ranking,
    plain_scores,
    save_classifier,
    scorer,
    starting_point,
    texts,
)
from test_vision import image_batch, plain_image_results
from torch.distributed.fsdp import FSDPModule

from treadle.engines import (
    Engine,
    EngineOptions,
    ModelOptions,
    TrainOptions,
    checkpoint,
    export,
    memory,
    models,
)
from treadle.protocol import Loss, UserError

VALUED = Loss(
    lambda x: (((x["value"] - 1) ** 2 * x["weight"]).sum(), {"v": x["value"]}), ("value",), ("weight",)
)
RECOVERS = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="needs a newer torch")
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


def update_pairs(rank, path, options):
    engine, batch = join(path, **options), pair_batch()
    batch = batch if "sequence_parallel" in options else (batch[:4], batch[4:])[rank]
    return engine.evaluate(batch, PAIRED), engine.update(batch, PAIRED), whole_gradients(engine)


@pytest.mark.parametrize("options", [{}, {"sequence_parallel": 2}], ids=str)
def test_pairs_stay_whole_on_several_ranks(pool, options):
    loss, expected = plain_pair_results(path := tiny_models.folder())
    for before, metrics, found in pool.run(2, update_pairs, path, options | {"micro_batch_tokens": 15}):
        assert before["loss"] == metrics["loss"] == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=5e-4)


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


def scores(_, path, idle):
    batch = share(texts(), idle=idle)
    return batch, join(path, head="score", trains=False, micro_batch_tokens=30).infer(batch, ["score"])


@pytest.mark.parametrize(("name", "idle"), [("llama", 1), ("distilbert", 0)])
def test_a_sharded_classifier_scores_each_ranks_rows(pool, name, idle, tmp_path):
    model = save_classifier(tmp_path, name)
    for batch, found in pool.run(2, scores, tmp_path, idle):
        expected = plain_scores(model, batch) if len(batch) else torch.empty(0, 1)
        torch.testing.assert_close(found["score"], expected)


def rank_pairs(rank, model, options, folder):
    options = TrainOptions(grad_clip=None, lr=1e-2, micro_batch_tokens=30, **options)
    engine = Engine(model, options, head="score", device=CPU, distributed=True)
    batch = pairs() if options.sequence_parallel > 1 else (pairs()[:2], pairs()[2:])[rank]
    engine.update(batch, RANKED)
    engine.save(folder / "saved")
    engine.export(folder / "out")
    return whole_gradients(engine)


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [("llama", {}, {"sequence_parallel": 2}), ("qwen2", {"lora_rank": 2}, {}), ("encoder", {}, {})],
    ids=str,
)
def test_a_sharded_score_head_trains_as_on_one_rank(pool, name, model, options, tmp_path):
    path = starting_point(tmp_path / "start", name)
    alone = scorer(path, TrainOptions(grad_clip=None), **model)
    expected, _ = gradients(alone, pairs(), RANKED)
    for found in pool.run(
        2, rank_pairs, ModelOptions(path=str(path), dtype="float32", **model), options, tmp_path
    ):
        torch.testing.assert_close(found, expected, **CLOSE)
    alone.load(tmp_path / "saved")
    torch.testing.assert_close(alone.infer(pairs(), ["score"])["score"], plain_ranking(tmp_path / "out")[0])


def imitate_in_slices(_, teacher, student):
    student = join(student, sequence_parallel=2)
    return imitate(join(teacher, trains=False, sequence_parallel=2), student), whole_gradients(student)


def test_ranks_that_split_passes_give_and_read_the_likeliest_ids(pool):
    paths = tiny_models.folder("qwen2"), tiny_models.folder()
    torch.testing.assert_close(pool.run(2, imitate_in_slices, *paths), [plain_imitation(*paths)] * 2, **CLOSE)


def one_update(_, model):
    engine = Engine(model, TrainOptions(grad_clip=None), device=CPU, distributed=True)
    engine.update(share(make_batch()[:2]), WEIGHTED)
    return whole_gradients(engine)


def test_experts_that_only_one_rank_uses_and_scalars_get_their_gradient(pool, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_models.folder(), tmp_path / "source")
    (source / "own.py").write_text(
        "import torch\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Experts(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.experts = torch.nn.ModuleDict({str(i): torch.nn.Linear(32, 32) for i in range(32)})\n"
        "        self.gain = torch.nn.Parameter(torch.ones(()))\n"
        "    def forward(self, x):\n"
        "        routes, y = x.argmax(-1), torch.zeros_like(x)\n"
        "        for i in routes.unique().tolist():\n"
        "            y[routes == i] = self.experts[str(i)](x[routes == i])\n"
        "        return self.gain * y\n"
        "class Own(LlamaForCausalLM):\n"
        "    config_class = OwnConfig\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        for layer in self.model.layers:\n"
        "            layer.mlp = Experts()\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    cache = ("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(*cache)
    options = ModelOptions(path=str(source), dtype="float32", trust_remote_code=True)
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(models.load_config(options), trust_remote_code=True)
    safetensors.torch.save_model(made, source / "model.safetensors", {"format": "pt"})

    def on_rank(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cache[0], f"{cache[1]}{rank}")
            return one_update(rank, options)

    expected, _ = gradients(Engine(options, TrainOptions(grad_clip=None), device=CPU), make_batch()[:2])
    assert not all(gradient.any() for gradient in expected.values())
    for found in pool.run(2, on_rank):
        torch.testing.assert_close(found, expected, **CLOSE)


def first_update_with_an_idle_replica(_, path):
    engine = join(path, shard_size=1, micro_batch_tokens=16)
    return engine.update(share(make_batch()[:2], idle=1), WEIGHTED)["grad_norm"]


def test_replicas_plan_their_memory_together_even_if_one_begins_without_rows(pool):
    first, second = pool.run(2, first_update_with_an_idle_replica, tiny_models.folder())
    assert first == second > 0


def small_steps(_, path):
    engine = join(path, "bfloat16", lr=1e-6)
    before = whole_state(engine)
    for _ in range(20):
        engine.update(share(make_batch()[:2]), WEIGHTED)
    key = "model.model.norm.weight", "master"
    return before[key], whole_state(engine)[key], {tensor.dtype for tensor in sent(engine).values()}


def test_small_updates_add_up_under_bfloat16(pool):
    exact = tiny_models.plain(tiny_models.folder()).model.norm.weight.detach()
    for before, after, dtypes in pool.run(2, small_steps, tiny_models.folder()):
        assert torch.equal(before, exact)
        assert (after - exact).abs().median() == pytest.approx(2e-5, rel=0.1)
        assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "logp"), ("qwen3_5_text", "logp"), ("qwen2", "value")]
)
def test_bfloat16_gradients_are_added_over_ranks_in_float32(pool, family, head):
    """With a row a pass, both round the same numbers, and only the order of the sum differs."""
    loss, path = WEIGHTED if head == "logp" else VALUED, tiny_models.folder(family)

    def on_rank(_):
        engine = join(path, "bfloat16", head, micro_batch_tokens=1)
        engine.update(share(make_batch()[:6]), loss)
        return whole_gradients(engine)

    options = TrainOptions(grad_clip=None, micro_batch_tokens=1)
    alone = make_engine(family, options, dtype="bfloat16", head=head, temperature=0.7)
    torch.testing.assert_close(pool.run(2, on_rank)[0], gradients(alone, make_batch()[:6], loss)[0], **CLOSE)


def step_after_a_broken_one(rank, path, options):
    engine, broken = join(path, **options), share(make_batch())
    before = sent(engine)
    if rank == 1:
        broken.set_flat("weight", broken.flat("weight") * math.inf)
    assert engine.update(broken, WEIGHTED)["skipped_updates"] == 1
    torch.testing.assert_close(sent(engine), before, rtol=0, atol=0)
    engine.update(share(make_batch()), WEIGHTED)
    return whole_gradients(engine)


@pytest.mark.parametrize("shard_size", [1, 2])
def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(pool, shard_size):
    expected, _ = gradients(make_engine(temperature=0.7), make_batch())
    for found in pool.run(2, step_after_a_broken_one, tiny_models.folder(), {"shard_size": shard_size}):
        torch.testing.assert_close(found, expected, **CLOSE)


def short_of_memory(rank, path, where, limit, options):
    """Only rank 1 is, in any pass of more than `limit` tokens."""
    engine = join(path, **options)

    def fail(_=None):
        raise torch.OutOfMemoryError("pretend")

    def watch(_, __, output):
        if rank == 1 and output.shape[1] > limit:
            if where == "forward":
                fail()
            if output.requires_grad:
                output.register_hook(fail)

    models.blocks_of(engine.backend.network.model)[where == "forward"].mlp.register_forward_hook(watch)
    batch = share(make_batch(), options.get("sequence_parallel", 1))
    try:
        outputs = engine.infer(batch, ["logp"])
        metrics = engine.update(batch, WEIGHTED)
    except UserError as error:
        return str(error)
    return batch, outputs, metrics, whole_gradients(engine), engine.backend.memory.token_budget(0)


@RECOVERS
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (20, {"micro_batch_tokens": 30}),
        (20, {"shard_size": 1}),
        (10, {"sequence_parallel": 2, "recompute": True, "micro_batch_tokens": 15}),
        (10, {"sequence_parallel": 2, "shard_size": 1}),
    ],
    ids=str,
)
def test_when_one_rank_runs_out_of_memory_all_begin_again_on_a_smaller_plan(pool, where, limit, options):
    alone = make_engine("qwen2", temperature=0.7)
    results = pool.run(2, short_of_memory, tiny_models.folder("qwen2"), where, limit, options)
    for batch, outputs, *_ in results:
        torch.testing.assert_close(outputs.flat("logp"), alone.infer(batch, ["logp"]).flat("logp"), **CLOSE)
    expected, expected_metrics = gradients(alone, make_batch())
    for *_, metrics, found, budget in results:
        torch.testing.assert_close(found, expected, **CLOSE)
        assert metrics == pytest.approx(expected_metrics, rel=1e-4)
        assert budget == results[0][-1] < options.get("micro_batch_tokens", 30)


@RECOVERS
def test_a_row_that_fits_no_plan_is_an_error_on_every_rank(pool):
    for message in pool.run(2, short_of_memory, tiny_models.folder(), "backward", 5, {}):
        assert "One row does not fit" in message


def plan_with_uneven_memory(rank, path):
    engine = join(path, sequence_parallel=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda _: 10**12 if rank else 10**5)
        engine.update(make_batch(), WEIGHTED)
    return engine.backend.memory.last_pass, models.host._sharers


def test_all_ranks_plan_for_the_one_with_the_least_memory_and_share_their_host(pool):
    (first, sharers), (second, _) = pool.run(2, plan_with_uneven_memory, tiny_models.folder())
    assert first == second
    assert first[2] == 2  # blocks to recompute
    assert sharers >= 2


def send_through_faults(rank, path):
    engine = join(path, trains=False)

    class Broken:
        def send(self, tensors):
            next(iter(tensors))
            raise ConnectionError("the sampler is gone")

    class Deaf:
        def send(self, tensors):
            pass

    if rank == 0:
        weights = engine.manifest(Broken())  # on this rank alone
        with pytest.raises(ConnectionError):
            engine.send(weights)
        engine.send(None)
        engine.send(engine.manifest(Deaf()))
    return [sent(engine) for _ in range(1 + 3 * rank)]


def test_a_transport_that_fails_or_is_absent_on_one_rank_strands_no_other(pool):
    expected = dict(tiny_models.plain(tiny_models.folder()).named_parameters())
    first, second = pool.run(2, send_through_faults, tiny_models.folder())
    torch.testing.assert_close([*first, *second], [expected] * 5, rtol=0, atol=0)


def save_while_training(rank, path, folder, room):
    actor, critic = join(path, lr=1e-2), join(path, head="value", lr=1e-2)
    gate, batch = threading.Event(), share(make_batch())
    actor.update(batch, WEIGHTED)
    saved = whole_state(actor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda _: 10**12 if room or rank else 0)
        if room and rank == 1:
            checkpoint._WRITER.submit(gate.wait)  # so rank 0's writer waits in a collective meanwhile
        writes = [actor.save_in_background(folder / "actor"), critic.save_in_background(folder / "critic")]
    metrics = actor.update(batch, WEIGHTED)
    assert [write.done() for write in writes] == [not room] * 2
    dist.barrier()
    gate.set()
    assert [write.result() for write in writes] == [None, None]

    resumed = join(path, lr=1e-2)
    resumed.load(folder / "actor")
    torch.testing.assert_close(whole_state(resumed), saved, rtol=0, atol=0)
    assert resumed.update(batch, WEIGHTED) == metrics
    torch.testing.assert_close(whole_state(resumed), whole_state(actor), rtol=0, atol=0)
    critic.load(folder / "critic")


@pytest.mark.parametrize("room", [True, False])
def test_a_background_save_holds_the_state_of_its_moment_and_resumes_exactly(pool, room, tmp_path):
    pool.run(2, save_while_training, tiny_models.folder(), tmp_path, room)


def fail_to_write_and_read(rank, path, folder):
    engine = join(path)
    with pytest.raises(OSError, match="IsADirectory"):
        engine.save(folder / "blocked")
    with pytest.raises(OSError, match="IsADirectory"):
        engine.save_in_background(folder / "blocked").result()
    with pytest.raises(OSError, match="blocked"):
        engine.load(folder / "blocked")
    with pytest.raises(OSError, match="exists"):
        engine.export(folder / "file")
    engine.save(folder / "partial")
    if rank == 0:
        (folder / "partial/__1_0.distcp").unlink()
    dist.barrier()
    with pytest.raises(OSError, match="__1_0"):
        engine.load(folder / "partial")


def test_one_ranks_failed_or_missing_part_is_an_error_on_all(pool, tmp_path):
    (tmp_path / "blocked/__1_0.distcp").mkdir(parents=True)
    (tmp_path / "file").touch()
    pool.run(2, fail_to_write_and_read, tiny_models.folder(), tmp_path)
    assert not (tmp_path / "blocked/.metadata").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_plain_tensors_under_the_released_keys_loads_in_any_layout(pool, tmp_path):
    path = tiny_models.folder()
    shapes = {name: p.shape for name, p in tiny_models.plain(path).named_parameters(prefix="model")}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    moments = {
        name: {"step": torch.tensor(3.0), "exp_avg": torch.randn(shape), "exp_avg_sq": torch.rand(shape)}
        for name, shape in shapes.items()
    }
    dcp.save({"weights": weights, "optimizer": moments}, checkpoint_id=tmp_path / "saved", no_dist=True)
    expected = {(n, key): x for n in shapes for key, x in (moments[n] | {"master": weights[n]}).items()}
    for shard_size in (1, 2, 4):
        for state, _ in pool.run(4, resume, path, "bfloat16", tmp_path, {"shard_size": shard_size}):
            torch.testing.assert_close(state, expected, rtol=0, atol=0)

    def as_reference(_):
        engine = join(path, trains=False)
        engine.load(tmp_path / "saved", optimizer=False)
        return {f"model.{name}": tensor for name, tensor in sent(engine).items()}

    torch.testing.assert_close(pool.run(4, as_reference), [weights] * 4, rtol=0, atol=0)


@pytest.mark.parametrize("shard_size", [1, 2])
def test_replicas_write_one_copy_between_them_and_export_in_the_familys_format(pool, shard_size, tmp_path):
    path = tiny_models.folder("qwen3_moe")

    def on_rank(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(export, "_FILE_BYTES", 1)
            return train_save_and_export(rank, path, "float32", tmp_path, {"shard_size": shard_size})

    state, weights = pool.run(4, on_rank)[0]
    alone = make_engine("qwen3_moe")
    alone.load(tmp_path / "saved")
    torch.testing.assert_close(whole_state(alone), state, rtol=0, atol=0)
    written = dcp.FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    assert len(written["weights.model.lm_head.weight"].chunks) == shard_size

    def names(folder):
        return [sorted(safetensors.torch.load_file(file)) for file in Path(folder).glob("*.safetensors")]

    files = names(tmp_path / "exported")
    assert (len(files), [sorted(itertools.chain(*files))]) == (3 if shard_size > 1 else 1, names(path))
    exported = dict(tiny_models.plain(tmp_path / "exported").named_parameters())
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)


def most_bytes_while_loading(_, path, small):
    """A mapped file is the system's cache, which ranks share, and does not count."""

    def private_bytes():
        sizes = psutil.Process().memory_info()
        return sizes.rss - sizes.shared

    def watch():
        while not done.wait(0.002):
            seen.append(private_bytes())

    join(small, "bfloat16")  # for the imports
    seen, done = [private_bytes()], threading.Event()
    threading.Thread(target=watch).start()
    try:
        engine = join(path, "bfloat16")
    finally:
        done.set()
    return max(seen) - seen[0], sum(master.nbytes for master in engine.backend.optimizer.masters.values())


def test_no_rank_holds_the_whole_model_while_it_loads(pool, tmp_path):
    small = tiny_models.folder("qwen3_moe")
    sizes = {"num_hidden_layers": 16, "hidden_size": 512, "moe_intermediate_size": 256}
    config = transformers.AutoConfig.from_pretrained(small, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    whole = 4 * model.num_parameters()
    for most, kept in pool.run(4, most_bytes_while_loading, tmp_path, small):
        assert kept == pytest.approx(whole / 4, rel=0.01)
        assert most < 0.75 * whole


def objects_over_steps(_, path, folder):
    actor, reference = join(path), join(path, trains=False)
    batch, counts = share(make_batch()[:2]), []
    for round_ in range(3):
        for _ in range(5):
            reference.infer(batch, ["logp"])
            actor.update(batch, WEIGHTED)
            actor.send(None)
        actor.save_in_background(folder / str(round_)).result()
        gc.collect()
        objects = gc.get_objects()
        lists = [len(x) for x in objects if type(x) is list and x and "fsdp" in type(x[0]).__module__]
        counts.append((sum(issubclass(type(x), torch.Tensor) for x in objects), sum(lists)))
        del objects
    return counts


@RECOVERS
def test_steps_and_saves_leave_nothing_behind(pool, tmp_path):
    for _, second, third in pool.run(2, objects_over_steps, tiny_models.folder(), tmp_path):
        assert second == third


def refusals(_, padded, packed):
    with pytest.raises(UserError, match=r"^sequence_parallel: Bloom.* takes padded batches"):
        join(padded, sequence_parallel=3)
    with pytest.raises(UserError, match=r"^sequence_parallel: 3 does not divide the model's 4 heads"):
        join(packed, sequence_parallel=3)
    with pytest.raises(ValueError, match=r"^shard_size"):
        join(packed, shard_size=2)
    for key, value, message in [("num_hidden_layers", 3, "lacks 9"), ("intermediate_size", 8, "shape")]:
        with pytest.raises(UserError, match=message):
            Engine(ModelOptions(path=packed, overrides={key: value}), device=CPU, distributed=True)


def test_layouts_and_files_that_do_not_fit_are_refused(pool):
    pool.run(3, refusals, tiny_models.folder("bloom"), tiny_models.folder())
    with pytest.raises(ValueError, match=r"^sequence_parallel \(2\) must divide the number of ranks \(1\)"):
        make_engine(options=EngineOptions(sequence_parallel=2))


def timeouts(_, path):
    groups = vars(join(path, shard_size=2, sequence_parallel=2)._ranks).values()
    return {group.handle._get_backend(CPU).options._timeout.seconds for group in groups}


def test_every_group_has_the_default_groups_timeout(pool):
    assert pool.run(4, timeouts, tiny_models.folder(), timeout=77) == [{77}] * 4


def replay_and_update(_, path, options):
    trains = TrainOptions(grad_clip=None, router_aux_coef=5, micro_batch_tokens=16, **options)
    engine = Engine(
        ModelOptions(path=path, dtype="float32"), trains, replay=True, device=CPU, distributed=True
    )
    metrics = engine.update(share(routed_batch(), trains.sequence_parallel), WEIGHTED)
    return whole_gradients(engine), metrics


@pytest.mark.parametrize("options", [{"recompute": True}, {"sequence_parallel": 2}], ids=str)
def test_replay_and_the_auxiliary_loss_do_not_depend_on_the_layout(pool, options):
    _, expected, figures = plain_replay("qwen3_moe", routed_batch(), 5)
    for found, metrics in pool.run(2, replay_and_update, tiny_models.folder("qwen3_moe"), options):
        torch.testing.assert_close(found, expected, **CLOSE)
        assert {name: metrics[name] for name in figures} == pytest.approx(figures, rel=1e-4)


def train_adapter(_, model, options, folder):
    engine = Engine(
        model, TrainOptions(grad_clip=None, lr=0.01, **options), merges=True, device=CPU, distributed=True
    )
    engine.update(share(make_batch(), idle=1), WEIGHTED)
    engine.export(folder)
    return whole_gradients(engine), sent(engine), engine.infer(make_batch(), ["logp"]).flat("logp")


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    ("family", "targets", "form", "options"),
    [
        ("llama", TIED_HEAD, "merged", {"micro_batch_tokens": 24}),
        ("gpt2", "all-linear", "adapter", {"recompute": True}),
        ("qwen2", "all-linear", "merged", {"shard_size": 1}),
    ],
    ids=str,
)
def test_a_sharded_adapter_trains_as_in_peft_and_merges(pool, family, targets, form, options, tmp_path):
    start = tiny_models.adapter(family, targets)
    model = ModelOptions(
        path=tiny_models.folder(family), dtype="float32", lora_adapter=start, lora_export=form
    )
    for found, weights, logp in pool.run(2, train_adapter, model, options, tmp_path):
        torch.testing.assert_close(found, peft_gradients(family, start), **CLOSE)
        merged = tiny_models.plain(tmp_path)
        torch.testing.assert_close(plain_outputs(merged, make_batch())[0], logp, **CLOSE)
        merged = merged if form == "merged" else tiny_models.with_adapter(family, tmp_path).merge_and_unload()
        torch.testing.assert_close(weights, dict(merged.named_parameters()))


def test_a_sharded_adapter_trains_beside_a_base_in_bfloat16(pool, tmp_path):
    start = tiny_models.adapter("qwen2")
    model = ModelOptions(path=tiny_models.folder("qwen2"), dtype="bfloat16", lora_adapter=start)
    found, *_ = pool.run(2, train_adapter, model, {}, tmp_path)[0]
    for name, expected in peft_gradients("qwen2", start).items():
        assert found[name].dtype == torch.float32
        assert (found[name] - expected).norm() < 0.2 * expected.norm()


def train_on_images(rank, path, batch, options):
    trains = TrainOptions(grad_clip=None, **options)
    engine = Engine(ModelOptions(path=path, dtype="float32"), trains, device=CPU, distributed=True)
    engine.update(batch if options else [batch[:-2], batch[-2:]][rank], WEIGHTED)  # the last two are text
    return whole_gradients(engine)


@pytest.mark.parametrize("options", [{}, {"sequence_parallel": 2}], ids=str)
def test_images_may_be_on_one_rank_only_or_split_between_ranks(pool, options):
    path = tiny_vision.folder("qwen3_vl_moe")
    batch, pictures = image_batch(path)
    for found in pool.run(2, train_on_images, path, batch, options):
        torch.testing.assert_close(found, plain_image_results(path, batch, pictures)[1], rtol=1e-3, atol=3e-4)
