import functools

import pytest
import tiny_models
import torch
from test_engine import CPU, WEIGHTED, gradients, make_batch, make_engine

from treadle.engines import Engine, ModelOptions, TrainOptions, memory, models
from treadle.protocol import DataProto, UserError

GB = 10**9
META = torch.device("meta")  # stands for an accelerator


class FakeOptimizer:
    def __init__(self, size):
        self.size, self.device = size, None

    def bytes_to_add(self, _):
        return self.size

    def to(self, device):
        self.device = device

    def state(self):
        pass


def plan_for(free, monkeypatch, parameters=4 * GB, **options):
    """The sizes are about those of Qwen3-4B."""
    optimizer = FakeOptimizer(12 * parameters)
    monkeypatch.setattr(memory, "free_memory", lambda _: free - optimizer.size * (optimizer.device == META))
    costs = memory.Costs(blocks=36, block=180_000, block_input=5120, gradient=4 * parameters + 2 * GB)
    plan = memory.MemoryPlan(META, TrainOptions(**options), costs, optimizer)
    plan.place_optimizer()
    return plan


def test_speed_is_given_up_in_order_and_only_as_far_as_needed(monkeypatch):
    def choices(free):
        plan = plan_for(free * GB, monkeypatch)
        budget = plan.token_budget(prompt=512)
        return budget, plan.begin_pass(budget, units=4), plan.optimizer_device

    assert choices(250) == (16384, 0, META)
    budget, recomputed, device = choices(120)
    assert (2048 < budget < 16384, recomputed, device) == (True, 0, META)
    budget, recomputed, device = choices(78)
    assert (budget, 0 < recomputed < 36, device) == (2048, True, META)
    budget, recomputed, device = choices(48)
    assert (budget > 2048, recomputed, device) == (True, 0, CPU)


def test_a_long_row_recomputes_the_fewest_blocks_that_make_it_fit(monkeypatch):
    plan = plan_for(120 * GB, monkeypatch)
    count, costs = plan.begin_pass(20_000, units=1), plan._costs
    assert costs.activations(20_000, count) <= plan._room < costs.activations(20_000, count - 1)


def test_options_overrule_the_plan(monkeypatch):
    roomy = plan_for(250 * GB, monkeypatch, recompute=True, offload_optimizer=True, micro_batch_tokens=99)
    assert (roomy.token_budget(0), roomy.begin_pass(99, 1), roomy.optimizer_device) == (99, 36, CPU)
    tight = plan_for(48 * GB, monkeypatch, recompute=False, offload_optimizer=False)
    assert (tight.begin_pass(99_999, 1), tight.optimizer_device, tight.shrink()) == (0, META, False)


def test_running_out_of_memory_tries_every_way_and_then_gives_up(monkeypatch):
    plan, tried = plan_for(250 * GB, monkeypatch), []
    for _ in range(40):
        rows = max(plan.token_budget(0) // 4000, 1)
        tried.append((rows, plan.begin_pass(4000 * rows, rows), plan.optimizer_device))
        if not plan.shrink():
            break
    assert tried[:3] == [(4, 0, META), (2, 0, META), (1, 0, META)]
    offloaded = tried.index((1, 36, META)) + 1
    assert (tried[offloaded], tried[-1]) == ((4, 0, CPU), (1, 36, CPU))


def test_measured_costs_predict_what_a_longer_pass_saves():
    engine, saved = make_engine(), {}
    network = engine.backend.network
    weights = {parameter.data_ptr() for parameter in network.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = network(**models.single_row(network.model, torch.arange(200) % 50))
    costs = engine.backend.memory._costs
    actual = sum(size for address, size in saved.items() if address not in weights)
    assert output.requires_grad
    assert 200 * costs.blocks * costs.block == pytest.approx(actual, rel=0.05)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_recomputation_runs_each_block_twice_for_the_same_gradient(family):
    engine, calls = make_engine(family, TrainOptions(grad_clip=None, recompute=True)), []
    block = models.blocks_of(engine.backend.network.model)[1]
    for child in block.children():
        child.register_forward_pre_hook(lambda module, _: calls.append(module))
    engine.infer(make_batch(), ["logp"])
    once = calls.count(calls[0])
    torch.testing.assert_close(gradients(engine, make_batch()), gradients(make_engine(family), make_batch()))
    assert calls.count(calls[0]) == 3 * once


def run_out_of_memory_above(engine, tokens):
    """It strikes in the backward pass, when the last block's gradient has been collected already."""

    def fail(_):
        raise torch.OutOfMemoryError("pretend")

    def watch(_, __, output):
        if output.shape[1] > tokens and output.requires_grad:
            output.register_hook(fail)

    models.blocks_of(engine.backend.network.model)[0].register_forward_hook(watch)


def test_an_update_that_runs_out_of_memory_restarts_and_gives_the_same_gradient():
    engine = make_engine()
    run_out_of_memory_above(engine, 20)
    expected = gradients(make_engine(), make_batch())
    torch.testing.assert_close(gradients(engine, make_batch()), expected, rtol=1e-4, atol=1e-4)
    assert engine.backend.memory.token_budget(0) < 30


def test_a_row_that_cannot_fit_is_an_error_that_says_what_to_do():
    engine = make_engine()
    run_out_of_memory_above(engine, 5)
    with pytest.raises(UserError, match=r"rollout\.max_tokens"):
        engine.update(make_batch(), WEIGHTED)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_compiled_blocks_serve_every_length_and_give_the_same_gradient(family, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    model = ModelOptions(path=tiny_models.folder(family), dtype="float32", compile=True)
    engine = Engine(model, TrainOptions(grad_clip=None, lr=0), device=CPU)
    expected = gradients(make_engine(family, TrainOptions(grad_clip=None, lr=0)), make_batch())
    torch.testing.assert_close(gradients(engine, make_batch()), expected, rtol=1e-4, atol=1e-4)
    first = len(graphs)
    for length in (4, 9, 33, 100):
        row = {
            "tokens": [[5] * length],
            "loss_mask": [[False] + [True] * (length - 1)],
            "weight": [[1.0] * length],
        }
        engine.update(DataProto.from_lists(row), WEIGHTED)
    kinds = len(set(engine.backend.network.model.config.layer_types))
    assert 0 < first == len(graphs) <= 4 * kinds  # the attention call cuts a block into four
