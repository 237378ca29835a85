"""`linear` against torch's own in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from treadle.kernels import linear, native, record, replay


@pytest.mark.parametrize("seed", range(24))
def test_output_and_gradients_match_float64(implementation, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    out, depth = rng.choice([8, 13, 16, 64, 112, 208]), rng.choice([1, 7, 96, 301])
    for leading in [(), (0,), (rng.randint(1, 13),), (2, rng.randint(8, 32)), (rng.randint(90, 420),)]:
        x = torch.randn(*leading, depth + 2)[..., 1:-1].requires_grad_(seed % 3 > 0)
        weight = (torch.randn(out, depth) * depth**-0.5).requires_grad_(seed % 3 < 2)
        bias = rng.choice([None, torch.randn(out, requires_grad=True)])
        inputs = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
        y = linear(x, weight, bias)
        expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double()).float()
        torch.testing.assert_close(y, expected, atol=1e-5, rtol=1e-5)
        grad = torch.randn_like(y)
        found, wanted = (torch.autograd.grad(each, inputs, grad) for each in (y, expected))
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_the_weights_gradient_arrives_once_by_one_way_or_the_other(implementation):
    x, weight, total = torch.randn(5, 24), torch.randn(32, 24, requires_grad=True), torch.zeros(32, 24)

    def add_product(a, b):
        total.addmm_(a, b)

    linear(x, weight, None, add_product).sum().backward()
    assert (weight.grad is None) == (implementation != "pytorch")
    torch.testing.assert_close(total if weight.grad is None else total + weight.grad, x.sum(0).expand(32, 24))


@pytest.mark.skipif(native.extension() is None, reason="the extension is not built")
def test_a_checkpoint_does_not_repeat_its_last_product(monkeypatch):
    calls, call = [], replay.call_on_rows
    monkeypatch.setattr(replay, "call_on_rows", lambda *args: calls.append(call(*args)))
    x, weight = torch.randn(5, 24), torch.randn(32, 24, requires_grad=True)
    checkpoint(lambda x: linear(x.sin(), weight, None), x, use_reentrant=False).sum().backward()
    assert len(calls) == 1
    torch.testing.assert_close(weight.grad, x.sin().sum(0).expand(32, 24))


@torch.inference_mode()
def test_a_replay_adds_the_bias_once(implementation):
    x, weight, bias = torch.randn(8, 24), torch.randn(32, 24), torch.randn(32)
    _, again = record(lambda: linear(x, weight, bias))
    for rows in (3, 8):
        x.normal_()
        torch.testing.assert_close(again(rows), F.linear(x, weight, bias)[:rows])


def test_an_input_of_another_width_is_refused(implementation):
    with pytest.raises(RuntimeError, match="shapes"):
        linear(torch.zeros(2, 25), torch.zeros(32, 24), None)
