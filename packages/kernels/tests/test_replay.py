import pytest
import torch
import torch.nn.functional as F

from treadle.kernels import FrozenLinear, Segments, attention, native, record, rms_norm, rotary, swiglu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_a_replay_computes_with_what_the_inputs_now_hold(implementation, dtype):
    torch.manual_seed(0)
    x, cache, gain = (torch.randn(shape).to(dtype) for shape in [(2, 24), (9, 1, 8), (24,)])
    layer = FrozenLinear(torch.randn(40, 24).to(dtype) / 5, None)
    keys, offsets = torch.tensor([0, 1, 2, 3, 4]).int(), torch.tensor([0, 2, 5]).int()

    def step():
        wide = layer(rms_norm(x, gain, 1e-6))
        q = swiglu(wide[:, :16], wide[:, 16:32]).view(2, 2, 8).transpose(0, 1).contiguous()
        q = rotary(q, x[:, :8].cos(), x[:, :8].sin())
        cache.index_copy_(0, keys[:2].long(), wide[:, None, 32:])
        segments = Segments(torch.arange(3).int(), offsets, keys, 1, 5)
        found = attention(q, cache, cache, segments, scale=0.5).flatten(1)
        return F.layer_norm(found, [16])[keys[:2] % 2] + torch.zeros(16).add_(1)

    result, replay = record(step)
    assert torch.equal(result, step())
    assert (replay is None) == (implementation == "pytorch")  # whose attention reads the offsets
    for turn in range(3) if replay else ():
        x.normal_()
        keys.copy_(torch.randperm(9)[:5])
        offsets[1] = 1 + turn
        assert torch.equal(replay(), step())


@pytest.mark.skipif(native.extension() is None, reason="the extension is not built")
@torch.inference_mode()
def test_a_replay_reads_the_keys_of_segments_that_were_used_before():
    q, cache = torch.randn(1, 2, 8), torch.randn(4, 1, 8)
    segments = Segments.from_counts(torch.tensor([0]), [1], [1], "cpu")
    attention(q, cache, cache, segments, scale=0.5)
    _, replay = record(lambda: attention(q, cache, cache, segments, scale=0.5))
    segments.keys.fill_(3)
    torch.testing.assert_close(replay(), cache[3].expand(1, 2, 8))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@torch.inference_mode()
def test_a_replay_repeats_onednns_packed_product(monkeypatch):
    monkeypatch.setattr(native, "extension", lambda: None)
    x, weight, bias = torch.randn(3, 24), torch.randn(40, 24), torch.randn(40)
    layer = FrozenLinear(weight, bias)
    _, replay = record(lambda: layer(x))
    x.normal_()
    torch.testing.assert_close(replay(), F.linear(x, weight, bias))


@pytest.mark.parametrize("frozen", [True, False])
@torch.inference_mode()
def test_a_replay_of_fewer_rows_leaves_the_others_out_of_its_products(implementation, frozen):
    x, weight = torch.randn(1, 7, 24), torch.randn(32, 24)
    layer = FrozenLinear(weight, None) if frozen else lambda x: F.linear(x, weight)
    result, replay = record(lambda: layer(x)[0])
    before = result.clone()
    x.normal_()
    torch.testing.assert_close(replay(3), F.linear(x, weight)[0, :3])
    assert torch.equal(result[3:], before[3:])
    torch.testing.assert_close(replay(), F.linear(x, weight)[0])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0)[0],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave((x > 0).long()),
        lambda x: x * torch.equal(x, x.abs()),
    ],
)
@torch.inference_mode()
def test_what_depends_on_values_is_run_and_not_repeated(step):
    x = torch.tensor([1.0, -2.0, 3.0])
    result, replay = record(lambda: step(x))
    assert torch.equal(result, step(x))
    assert replay is None
