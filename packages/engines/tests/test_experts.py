"""Mixtures of experts, against plain transformers with one row at a time."""

import pytest
import tiny_models
import torch
from test_engine import WEIGHTED, gradients, make_batch, make_engine
from torch.overrides import TorchFunctionMode

from treadle.engines import TrainOptions, models
from treadle.protocol import UserError

CLOSE = {"rtol": 1e-4, "atol": 2e-4}


class Forcing(TorchFunctionMode):
    """Makes the routers' own code choose the given experts, layer after layer."""

    def __init__(self, routes):
        super().__init__()
        self.layers = iter(routes.long().unbind(1))

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.topk and args[0].shape[1] == 4:  # not a choice among groups of experts
            chosen = next(self.layers)
            return args[0].gather(1, chosen), chosen
        return function(*args, **kwargs or {})


def routed_batch():
    """Rows with the same prompt have the same routes for three tokens, and then their own."""
    batch = make_batch()
    generator = torch.Generator().manual_seed(0)
    rows = [torch.rand(length, 2, 4, generator=generator).argsort()[..., :2] for length in batch.lengths]
    for row in rows:
        row[:3] = rows[1][: min(3, len(row))]
    batch.set_flat("routes", torch.cat(rows).short())
    return batch


def plain_replay(family, batch, coefficient):
    """The log-probs, gradients, auxiliary loss and load, with the batch's routes."""
    model, seen = tiny_models.plain(tiny_models.folder(family)), []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, output: seen.append(output))
    logps, terms, load, loss = [], [], torch.zeros(2, 4), 0
    for row in (batch[i] for i in range(len(batch))):
        tokens, mask = row.flat("tokens"), row.flat("loss_mask")[1:]
        seen.clear()
        with Forcing(row.flat("routes")):
            logits = model(tokens[None], use_cache=False).logits[0, :-1]
        policy = torch.distributions.Categorical(logits=logits)
        logp = policy.log_prob(tokens[1:])
        logps += [torch.zeros(1), logp.detach() * mask]
        loss += ((logp + 0.3 * policy.entropy())[mask] * row.flat("weight")[1:][mask]).sum()
        for layer, (scores, _, chosen) in enumerate(seen if mask.any() else []):
            scores = scores[:-1][mask].sigmoid() if family == "glm4_moe" else scores[:-1][mask].exp()
            counts = chosen[:-1][mask].flatten().bincount(minlength=4)
            terms.append(4 * (counts / counts.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum())
            load[layer] += counts
    aux = torch.stack(terms).mean()
    (loss + coefficient * aux).backward()
    expected = {name: p.grad for name, p in model.named_parameters(prefix="model")}
    peak = (load.amax(1) / load.mean(1)).max()
    return torch.cat(logps), expected, {"router_aux_loss": aux.item(), "expert_load_max": peak.item()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"micro_batch_tokens": 16, "recompute": True}),
        ("mixtral", {}),
        ("glm4_moe", {}),
        ("qwen3_5_moe_text", {"recompute": True}),
    ],
    ids=str,
)
def test_replayed_experts_stay_with_their_tokens_and_the_loss_is_that_of_each_row(family, options):
    batch = routed_batch()
    engine = make_engine(family, TrainOptions(grad_clip=None, router_aux_coef=5, **options), replay=True)
    assert engine.backend.packs == (family != "qwen3_5_moe_text")
    logp, expected, figures = plain_replay(family, batch, 5)
    torch.testing.assert_close(engine.infer(batch, ["logp"]).flat("logp"), logp, **CLOSE)
    found, metrics = gradients(engine, batch)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert {name: metrics[name] for name in figures} == pytest.approx(figures, rel=1e-4)
    assert all(value.abs().max() > 0.01 for name, value in found.items() if name.endswith("mlp.gate.weight"))


def test_missing_routes_are_an_error():
    engine, batch = make_engine("qwen3_moe", replay=True), routed_batch()
    with pytest.raises(ValueError, match="has none"):
        engine.update(make_batch(), WEIGHTED)
    batch.flat("routes")[int(batch.offsets[1]) + 2] = -1
    with pytest.raises(ValueError, match="row 1 lacks"):
        engine.infer(batch, ["logp"])
    with pytest.raises(UserError, match=r"router_replay: LlamaForCausalLM has no routers"):
        make_engine("llama", replay=True).infer(routed_batch(), ["logp"])


def test_in_bfloat16_the_router_is_exact_and_the_experts_take_grouped_products():
    model = make_engine("qwen3_moe", dtype="bfloat16").backend.network.model
    router, hidden = model.model.layers[0].mlp.gate, torch.randn(5, 32).bfloat16()
    torch.testing.assert_close(router(hidden)[0], (hidden.double() @ router.weight.double().T).float())

    class Counting(TorchFunctionMode):
        products = 0

        def __torch_function__(self, function, _, args=(), kwargs=None):
            self.products += "grouped_mm" in getattr(function, "__name__", "")
            return function(*args, **kwargs or {})

    with Counting() as counting:
        model(**models.single_row(model, torch.arange(9)))
    assert counting.products == 4
