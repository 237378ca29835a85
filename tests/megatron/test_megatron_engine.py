"""The real megatron-core on gloo ranks, against the FSDP engine on one rank."""

import functools
import math

import pytest
import tiny_models
import tiny_vision
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_pool import RankPool
from test_engine import (
    CPU,
    PAIRED,
    WEIGHTED,
    imitate,
    make_batch,
    pair_batch,
    plain_imitation,
    plain_pair_results,
    sent,
)
from test_experts import routed_batch
from test_score import RANKED, pairs, plain_ranking
from test_vision import image_batch, plain_image_results
from with_megatron import NEEDS_MEGATRON, on_cpu

from treadle.engines import Engine, EngineOptions, ModelOptions, TrainOptions
from treadle.protocol import Loss, UserError

pytestmark = NEEDS_MEGATRON

VALUED = Loss(
    lambda x: (((x["value"] - 1) ** 2 * x["weight"]).sum(), {"v": x["value"]}), ("value",), ("weight",)
)
CLOSE = {"rtol": 1e-4, "atol": 2e-4}
EXACT = {"rtol": 0, "atol": 0}
TP, PP, CP, EP, ETP = (
    {f"{kind}_parallel": 2} for kind in ("tensor", "pipeline", "context", "expert", "expert_tensor")
)


@pytest.fixture(scope="module")
def pool():
    with on_cpu():
        ranks = RankPool(4, "megatron_imports")
    yield ranks
    ranks.close()


def make(
    path, layout=None, *, head="logp", dtype="float32", trains=True, replay=False, model=None, **options
):
    """With a layout it is this rank's Megatron engine, and without one FSDP's, alone."""
    options |= {} if layout is None else {"backend": "megatron", **layout}
    options = (
        TrainOptions(**{"grad_clip": None, "lr": 1e-3} | options) if trains else EngineOptions(**options)
    )
    model = ModelOptions(path=str(path), dtype=dtype, **model or {})
    return Engine(
        model, options, head=head, temperature=0.7, replay=replay, device=CPU, distributed=layout is not None
    )


def share(engine, batch, idle=0):
    """This rank's rows. The first `idle` shares are empty."""
    shares = engine._options.shares(dist.get_world_size())
    index = shares[dist.get_rank()] - idle
    return batch[index :: max(shares) + 1 - idle] if index >= 0 else batch[:0]


def saved(folder):
    """A checkpoint's whole tensors, as torch reads them."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def gradients(folder):
    """Adam's first moment is a tenth of them after one step, and linear in them after any."""
    return {name: 10 * value for name, value in saved(folder).items() if name.endswith(".exp_avg")}


def bits(tensors):
    return {name: tensor.detach().contiguous().view(torch.int8) for name, tensor in tensors.items()}


def train(engine, batch, folder):
    """A critic takes two steps, since its head starts at zero and hides the rest in the first."""
    if engine._head == "value":
        engine.update(batch, VALUED)
    loss = VALUED if engine._head == "value" else WEIGHTED
    outputs = engine.infer(batch, loss.outputs)
    metrics = engine.update(batch, loss)
    engine.save(folder)
    return outputs, metrics


def train_rank(_, path, batch, layout, options, idle, folder):
    engine = make(path, layout, **options)
    batch["row"] = torch.arange(len(batch))
    batch = share(engine, batch, idle)
    return batch["row"].tolist(), *train(engine, batch, folder), engine._head == "logp" and sent(engine)


def assert_trains_as_fsdp(pool, folder, path, ranks, layout, idle=0, batch=None, **options):
    batch = routed_batch() if batch is None else batch
    results = pool.run(ranks, train_rank, path, batch, layout, options, idle, folder / "megatron")
    outputs, metrics = train(make(path, **options), batch, folder / "fsdp")
    torch.testing.assert_close(gradients(folder / "megatron"), gradients(folder / "fsdp"), **CLOSE)
    state = saved(folder / "megatron")
    for rows, own, figures, weights in results:
        for name in ("value",) if options.get("head") else ("logp", "entropy"):
            torch.testing.assert_close(own.flat(name), outputs[rows].flat(name), rtol=1e-5, atol=3e-5)
        assert figures == results[0][2] == pytest.approx(metrics, rel=1e-4)
        if weights:
            torch.testing.assert_close(
                weights, {name: state[f"weights.model.{name}"] for name in weights}, **EXACT
            )


SMALL = {"micro_batch_tokens": 16}
LAYOUTS = [
    (1, {}),
    (2, SMALL),
    (2, TP),
    (2, PP | SMALL),
    (2, CP),
    (4, TP | PP | SMALL | {"recompute": True}),
    (4, TP | CP | SMALL),
]
EXPERT_LAYOUTS = [
    (2, EP | SMALL),
    (2, ETP),
    (4, EP | PP | SMALL | {"recompute": True}),
    (4, EP | ETP | TP),
    (4, EP | CP),
    (4, {"expert_parallel": 4, "offload_model": True, "offload_optimizer": True}),
]


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        *[(family, *case) for family in ("llama", "qwen3_moe") for case in LAYOUTS],
        *[("qwen3_moe", *case) for case in EXPERT_LAYOUTS],
        *[(family, 4, TP | PP) for family in ("qwen2", "qwen3")],
        ("llama", 4, PP | CP | SMALL),
    ],
    ids=str,
)
def test_any_layout_gives_fsdp_s_log_probs_and_gradients(pool, tmp_path, family, ranks, layout):
    assert_trains_as_fsdp(pool, tmp_path, tiny_models.folder(family), ranks, layout)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        *[("llama", *case) for case in LAYOUTS[1:6]],
        *[("qwen3_moe", *case) for case in (*LAYOUTS[2:6], *EXPERT_LAYOUTS[:2])],
    ],
    ids=str,
)
def test_any_layout_gives_fsdp_s_values_and_their_gradients(pool, tmp_path, family, ranks, layout):
    assert_trains_as_fsdp(pool, tmp_path, tiny_models.folder(family), ranks, layout, head="value")


@pytest.mark.parametrize(
    ("layout", "replay"),
    [(TP | PP | EP | SMALL | {"recompute": True}, True), (TP | CP | EP, True), (PP | EP | SMALL, False)],
    ids=str,
)
def test_replayed_routes_and_the_auxiliary_loss_are_as_on_fsdp(pool, tmp_path, layout, replay):
    path, overrides = tiny_models.folder("qwen3_moe"), {"norm_topk_prob": True}
    assert_trains_as_fsdp(
        pool, tmp_path, path, 4, layout, replay=replay, router_aux_coef=5, model={"overrides": overrides}
    )


def update_pairs(_, path, layout, folder):
    engine = make(path, layout)
    found = engine.evaluate(pair_batch(), PAIRED), engine.update(pair_batch(), PAIRED)
    engine.save(folder)
    return found


@pytest.mark.parametrize("layout", [TP | PP, PP | CP], ids=str)
def test_pairs_stay_whole(pool, tmp_path, layout):
    loss, expected = plain_pair_results(path := tiny_models.folder())
    for before, metrics in pool.run(4, update_pairs, path, layout | SMALL, tmp_path):
        assert before["loss"] == metrics["loss"] == pytest.approx(loss, rel=1e-5)
    expected = {f"optimizer.{name}.exp_avg": value for name, value in expected.items()}
    torch.testing.assert_close(gradients(tmp_path), expected, rtol=1e-4, atol=5e-4)


def rank_pairs(_, path, layout, options, folder):
    engine = make(path, layout, head="score", **options)
    metrics = engine.update(pairs(), RANKED)
    engine.save(folder / "megatron")
    engine.export(folder / "out")
    return metrics, engine.infer(pairs(), ["score"])["score"]


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [("llama", TP | PP, {}), ("qwen3_moe", PP | CP | EP, {"router_aux_coef": 5})],
    ids=str,
)
def test_a_score_head_trains_as_on_fsdp_and_transformers_loads_it(pool, tmp_path, family, layout, options):
    path = tiny_models.folder(family)
    results = pool.run(4, rank_pairs, path, layout | SMALL, options, tmp_path)
    alone = make(path, head="score", **options)
    expected = alone.update(pairs(), RANKED)
    alone.save(tmp_path / "fsdp")
    torch.testing.assert_close(gradients(tmp_path / "megatron"), gradients(tmp_path / "fsdp"), **CLOSE)
    for metrics, scores in results:
        assert metrics == pytest.approx(expected, rel=1e-4)
        torch.testing.assert_close(scores, plain_ranking(tmp_path / "out")[0])


def imitate_and_save(_, teacher, student, layout, folder):
    student = make(student, layout)
    top = imitate(make(teacher, layout, trains=False), student)
    student.save(folder)
    return top


@pytest.mark.parametrize("layout", [TP | PP, TP | CP], ids=str)
def test_the_likeliest_ids_are_found_and_read_across_the_split_vocabulary(pool, tmp_path, layout):
    paths = tiny_models.folder("qwen2"), tiny_models.folder()
    top, expected = plain_imitation(*paths)
    torch.testing.assert_close(pool.run(4, imitate_and_save, *paths, layout | SMALL, tmp_path), [top] * 4)
    expected = {f"optimizer.{name}.exp_avg": value for name, value in expected.items()}
    torch.testing.assert_close(gradients(tmp_path), expected, **CLOSE)


def test_a_rank_whose_experts_get_no_token_keeps_in_step(pool, tmp_path):
    batch = routed_batch()
    batch.flat("routes")[:] = torch.tensor([0, 1])
    assert_trains_as_fsdp(pool, tmp_path, tiny_models.folder("qwen3_moe"), 4, EP, batch=batch, replay=True)


def test_ranks_without_rows_keep_in_step_and_the_gradient_is_clipped(pool, tmp_path):
    path = tiny_models.folder("qwen3_moe")
    assert_trains_as_fsdp(pool, tmp_path, path, 4, EP | PP | SMALL, idle=1, grad_clip=0.5, router_aux_coef=5)


def test_uneven_stages_with_tied_embeddings_and_scaled_positions(pool, tmp_path):
    config = tiny_models.plain(tiny_models.folder("llama")).config
    config.num_hidden_layers, config.vocab_size = 4, 53
    torch.manual_seed(0)
    type(tiny_models.plain(tiny_models.folder("llama")))(config).save_pretrained(tmp_path / "model")
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}}
    for ranks, layout in [
        (3, {"pipeline_parallel": 3, "stage_layers": (1, 2, 1)}),
        (4, TP | PP | {"stage_layers": (3, 1)}),
    ]:
        assert_trains_as_fsdp(
            pool, tmp_path / str(ranks), tmp_path / "model", ranks, layout | SMALL, model={"overrides": yarn}
        )


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("qwen3_vl", TP | PP | {"recompute": True, "micro_batch_tokens": 30}, {}),
        ("qwen3_vl_moe", TP | CP | EP, {}),
        ("qwen3_vl_moe", PP | EP, {"model": {"freeze_vision": True}, "head": "value"}),
    ],
    ids=str,
)
def test_rows_with_and_without_images_train_as_on_fsdp(pool, tmp_path, family, layout, options):
    path = tiny_vision.folder(family)
    assert_trains_as_fsdp(pool, tmp_path, path, 4, layout, batch=image_batch(path)[0], **options)


def look_and_export(_, path, batch, folder):
    model = ModelOptions(path=path, dtype="float32", freeze_vision=True)
    engine = Engine(model, TrainOptions(backend="megatron", **TP, **PP, **EP), device=CPU, distributed=True)
    engine.export(folder)
    return engine.infer(batch, ["logp"]).flat("logp")


def test_a_vision_model_gives_transformers_log_probs_and_is_exported_whole(pool, tmp_path):
    path = tiny_vision.folder("qwen3_vl_moe")
    batch, pictures = image_batch(path)
    expected, _ = plain_image_results(path, batch, pictures)
    for logp in pool.run(4, look_and_export, path, batch, tmp_path):
        torch.testing.assert_close(logp, expected, rtol=0, atol=5e-5)
    torch.testing.assert_close(*(bits(tiny_vision.plain(x).state_dict()) for x in (tmp_path, path)), **EXACT)


def round_trip(_, path, layout, dtype, trains, folder):
    engine = make(path, layout, dtype=dtype, trains=trains)
    engine.export(folder)
    return sent(engine)


@pytest.mark.parametrize(
    ("family", "layout", "dtype", "trains"),
    [
        ("llama", TP | PP, "bfloat16", True),
        ("qwen2", TP, "float32", False),
        ("qwen3_moe", TP | PP | EP, "float32", True),
        ("qwen3_moe", ETP | EP, "bfloat16", True),
    ],
    ids=str,
)
def test_weights_make_the_round_trip_bit_for_bit(pool, tmp_path, family, layout, dtype, trains):
    model = tiny_models.plain(tiny_models.folder(family))
    model.model.layers[1].self_attn.q_proj.weight.data[-1] = -0.0  # a sum would lose its sign
    model.save_pretrained(tmp_path / "start")
    expected = dict(model.named_parameters())
    rounded = {name: value.to(getattr(torch, dtype)) for name, value in expected.items()}
    for weights in pool.run(4, round_trip, tmp_path / "start", layout, dtype, trains, tmp_path / "export"):
        torch.testing.assert_close(bits(weights), bits(rounded), **EXACT)
    exported = dict(tiny_models.plain(tmp_path / "export").named_parameters())
    torch.testing.assert_close(bits(exported), bits(expected), **EXACT)


def two_steps(_, path, layout, dtype, folder):
    engine = make(path, layout, dtype=dtype)
    engine.update(share(engine, make_batch()), WEIGHTED)
    writing = engine.save_in_background(folder / "first")
    engine.update(share(engine, make_batch(1)), WEIGHTED)
    writing.result()
    engine.save(folder / "second")


def resume(_, path, layout, dtype, start, folder):
    engine = make(path, layout, dtype=dtype)
    engine.load(start)
    engine.save(folder / "first")
    engine.update(make_batch(1) if layout is None else share(engine, make_batch(1)), WEIGHTED)
    engine.save(folder / "second")


@pytest.mark.parametrize(
    ("family", "dtype", "before", "after"),
    [
        ("llama", "float32", TP | PP, CP),
        ("qwen3_moe", "float32", TP | PP | EP, ETP),
        ("qwen3_moe", "bfloat16", EP, TP),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_under_another_layout_and_on_fsdp(pool, tmp_path, family, dtype, before, after):
    path = tiny_models.folder(family)
    pool.run(4, two_steps, path, before, dtype, tmp_path)
    pool.run(4, resume, path, before, dtype, tmp_path / "first", tmp_path / "same")
    resume(0, path, None, dtype, tmp_path / "first", tmp_path / "fsdp")
    pool.run(4, resume, path, after, dtype, tmp_path / "first", tmp_path / "other")
    pool.run(4, resume, path, after, dtype, tmp_path / "fsdp/first", tmp_path / "back")
    torch.testing.assert_close(saved(tmp_path / "same/second"), saved(tmp_path / "second"), **EXACT)
    for name in ("fsdp", "other", "back"):
        torch.testing.assert_close(saved(tmp_path / name / "first"), saved(tmp_path / "first"), **EXACT)
        if dtype == "float32":
            torch.testing.assert_close(saved(tmp_path / name / "second"), saved(tmp_path / "second"), **CLOSE)


def start_from(_, path, folder):
    trained, frozen = make(path, TP | PP), make(path, TP, dtype="bfloat16", trains=False)
    trained.update(make_batch(), WEIGHTED)
    trained.save(folder)
    frozen.load(folder, optimizer=False)
    torch.testing.assert_close(sent(frozen), {n: x.bfloat16() for n, x in sent(trained).items()}, **EXACT)


def test_a_frozen_engine_takes_a_checkpoint_s_weights(pool, tmp_path):
    pool.run(4, start_from, tiny_models.folder("llama"), tmp_path)


def masters_held(_, path):
    return sum(master.numel() for master in make(path, EP).backend.optimizer.masters.values())


def test_each_master_is_on_one_rank_and_the_ranks_have_similar_parts(pool):
    path = tiny_models.folder("qwen3_moe")
    held = pool.run(4, masters_held, path)
    assert sum(held) == tiny_models.plain(path).num_parameters()
    assert max(held) < 1.25 * min(held)


def roles_in_turn(_, path):
    """Megatron's global state is that of the last new layout, which here is the reference's."""
    make(path, PP | TP | EP, head="value")
    reference, actor = make(path, CP | ETP, trains=False), make(path, PP | TP | EP)
    batches = [share(engine, make_batch()) for engine in (actor, reference)]
    found = [e.infer(b, ["logp"]).flat("logp") for e, b in zip((actor, reference), batches, strict=True)]
    return batches, found, actor.update(batches[0], WEIGHTED)


def test_roles_on_the_same_ranks_may_have_different_layouts(pool):
    path = tiny_models.folder("qwen3_moe")
    metrics = make(path).update(make_batch(), WEIGHTED)
    plain = functools.partial(make(path, trains=False).infer, outputs=["logp"])
    for batches, found, figures in pool.run(4, roles_in_turn, path):
        torch.testing.assert_close(found, [plain(batch).flat("logp") for batch in batches], **CLOSE)
        assert figures == pytest.approx(metrics, rel=1e-4)


def odd_updates(rank, path):
    engine = make(path, TP | PP)
    before, batch = sent(engine), make_batch()
    poison = math.nan if rank == 3 else 1.0
    skipped = engine.update(batch, Loss(lambda x: (x["logp"].sum() * poison, {}), ("logp",)))
    empty = engine.update(batch[:0], WEIGHTED)
    torch.testing.assert_close(sent(engine), before, **EXACT)
    return skipped["skipped_updates"], empty["skipped_updates"], empty["grad_norm"]


def test_a_bad_gradient_on_one_rank_is_skipped_by_all_and_no_rows_change_nothing(pool):
    assert pool.run(4, odd_updates, tiny_models.folder("llama")) == [(1, 0, 0)] * 4


def pass_through(_, path):
    config = make(path, {"megatron": {"deallocate_pipeline_outputs": True}}).backend.network.config
    assert config.deallocate_pipeline_outputs
    for options, message in [
        ({"no_such": 1}, "megatron.no_such: .* no such option"),
        ({"num_layers": 1}, "megatron.num_layers: this follows from"),
        ({"recompute_method": "block"}, "megatron.recompute_method: this follows from"),
        ({"fp16": True, "moe_token_dispatcher_type": "allgather"}, "Megatron refuses"),
    ]:
        with pytest.raises(UserError, match=message):
            make(path, {"megatron": options})


def test_megatron_s_own_options_reach_it_or_are_refused_by_name(pool):
    pool.run(4, pass_through, tiny_models.folder("qwen3_moe"))
