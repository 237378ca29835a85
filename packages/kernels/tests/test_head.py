"""The fused head on the CPU, with each implementation of its row passes."""

import dataclasses
import itertools
import math

import pytest
import torch
from head_reference import assert_same_gradients, check, inputs, objective, plain_stats, problem
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.kernels.head import Head, chunk, head_loss, memory, token_stats

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of at most 4 tokens, in tiles of 37 ids."""
    monkeypatch.setattr(chunk, "MAX_CHUNK_TOKENS", 4)
    monkeypatch.setattr(chunk, "CPU_TILE", 37)


def total_logp(_first, _end, stats):
    return stats.logp.sum()


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    units=st.lists(st.integers(0, 9), max_size=4),
    vocab=st.integers(1, 130),
    top_k=st.sampled_from([0, 1, 3, 50]),
    k=st.sampled_from([None, 1, 5]),
    weight=st.booleans(),
    bias=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1.0, 0.3, 2.0]),
    softcap=st.sampled_from([None, 2.0, 30.0]),
    temperature=st.sampled_from([1.0, 0.6]),
    seed=st.integers(0, 1000),
)
def test_any_head_matches_float64(implementation, small_chunks, units, vocab, top_k, **options):
    check(*problem(sum(units), vocab, **options), [0, *itertools.accumulate(units)], min(top_k, vocab))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
def test_a_real_vocabulary(implementation, dtype):
    check(*problem(3, 151_936, bias=True, dtype=dtype), [0, 1, 3], top_k=2)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_extreme_logits(implementation, small_chunks, softcap):
    hidden, head, ids = problem(5, 100, weight=False, softcap=softcap, temperature=0.7)
    with torch.no_grad():
        hidden += torch.tensor([0, 3e4, -3e4, 0, 0])[:, None]
        hidden *= torch.tensor([1, 1, 1, 1e4, 1e20])[:, None]
    check(hidden, head, ids, [0, 5])


def test_masked_logits_have_no_effect(implementation, small_chunks):
    hidden, head, ids = problem(3, 100, bias=True)
    with torch.no_grad():
        head.bias[20:] = -math.inf  # whole tiles, and part of one
    check(hidden, head, ids % 20, [0, 3], top_k=4)


def test_nan_stays_in_its_row(implementation):
    hidden, head, ids = problem(2, 50, weight=False)
    with torch.no_grad():
        hidden[0, (ids[0] + 1) % 50] = math.nan
    stats = token_stats(hidden, head, ids)
    assert stats.logp.isnan().tolist() == stats.entropy.isnan().tolist() == [True, False]


def test_a_nearly_certain_token_keeps_its_small_gradient_in_bfloat16(implementation):
    logits = torch.tensor([[8.0, 0.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    head_loss(logits, Head(None), torch.tensor([0]), total_logp, [0, 1]).backward()
    assert float(logits.grad[0, 0]) == pytest.approx(2 / (math.exp(8) + 2), rel=0.01)


def test_the_weight_gradient_is_summed_in_float32(monkeypatch):
    monkeypatch.setattr(chunk, "MAX_CHUNK_TOKENS", 1)
    hidden = torch.ones(300, 1, dtype=torch.bfloat16)  # a bfloat16 sum of halves stops at 128
    head = Head(torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True))
    head_loss(hidden, head, torch.zeros(300, dtype=torch.long), total_logp, range(301)).backward()
    assert head.weight.grad.flatten().tolist() == [150, -150]


def test_the_loss_sees_each_unit_once_and_whole(small_chunks):
    calls = []

    def loss(first, end, stats):
        calls.append((first, end, len(stats.logp)))
        return stats.logp.sum()

    head_loss(*problem(16, 10), loss, [0, 0, 2, 4, 4, 7, 16, 16])
    assert calls == [(0, 4, 4), (4, 5, 3), (5, 6, 9), (6, 7, 0)]


class Products(TorchDispatchMode):
    """Counts multiply-adds."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("offsets", "trained", "products"), [([0, 4, 8], True, 3), ([0, 4, 8], False, 2), ([0, 8], True, 4)]
)
def test_only_the_needed_products_run(small_chunks, offsets, trained, products):
    hidden, head, ids = problem(8, 100)
    head.weight.requires_grad_(trained)
    with Products() as counted:
        head_loss(hidden, head, ids, total_logp, offsets).backward()
    assert counted.count == products * 8 * head.weight.numel()
    assert (head.weight.grad is not None) == trained


@pytest.mark.parametrize("entry", ["head_loss", "token_stats"])
def test_extra_memory_does_not_grow_with_tokens_times_vocabulary(monkeypatch, entry):
    monkeypatch.setattr(chunk, "CPU_CHUNK_BYTES", 1 << 20)

    def peak(tokens):
        monkeypatch.setattr(memory, "_spare", [])
        hidden, head, ids = problem(tokens, 4096)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            if entry == "head_loss":
                head_loss(hidden, head, ids, total_logp, range(tokens + 1)).backward()
            else:
                token_stats(hidden, head, ids).logp.sum().backward()
        events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    few, many = peak(128), peak(1024)
    assert few > 1 << 20
    assert many - few < 0.02 * (1024 - 128) * 4096 * 4


def test_a_loss_that_ignores_the_stats_gives_zero_gradients():
    hidden, head, ids = problem(3, 10, bias=True)
    value = head_loss(hidden, head, ids, lambda *_: torch.tensor(2.0), [0, 3])
    assert value == 2
    assert not any(grad.any() for grad in torch.autograd.grad(value, inputs(hidden, head)))


def test_other_tensors_in_the_loss_get_their_gradient(small_chunks):
    hidden, head, ids = problem(6, 10)
    factor = torch.tensor(3.0, requires_grad=True)
    fused = head_loss(hidden, head, ids, lambda _a, _b, stats: factor * stats.entropy.sum(), [0, 3, 6])
    plain = factor * plain_stats(hidden, head, ids).entropy.sum()
    assert_same_gradients(*(torch.autograd.grad(value, [factor, hidden]) for value in (fused, plain)))


def test_the_loss_may_use_another_head():
    hidden, head, ids = problem(3, 10)
    teacher = problem(3, 10, seed=1)

    def loss(stats):
        return (stats.logp * token_stats(*teacher).logp.detach()).sum()

    fused = head_loss(hidden, head, ids, lambda _a, _b, stats: loss(stats), [0, 3])
    plain = loss(plain_stats(hidden, head, ids))
    assert_same_gradients(*(torch.autograd.grad(value, hidden) for value in (fused, plain)))


def test_inference_and_training_may_alternate(monkeypatch):
    monkeypatch.setattr(memory, "_spare", [])
    hidden, head, ids = problem(3, 10)
    with torch.inference_mode():
        value = head_loss(hidden, head, ids, total_logp, [0, 3])
        torch.testing.assert_close(value, token_stats(hidden, head, ids).logp.sum())
    check(hidden, head, ids, [0, 3])


def test_strided_inputs_and_autocast(implementation):
    hidden, head, ids = problem(6, 40, k=4, bias=True)
    head = dataclasses.replace(head, weight=head.weight[::2], bias=head.bias[::2])
    hidden, ids = hidden[::2], ids[::2, ::2] // 2
    with torch.autocast("cpu", torch.bfloat16):
        stats = token_stats(hidden, head, ids.int(), sum_squares=True)
    values = objective(stats), objective(plain_stats(hidden, head, ids))
    assert_same_gradients(*(torch.autograd.grad(value, inputs(hidden, head)) for value in values))


def test_stored_gradients_are_handed_over_once():
    value = head_loss(*problem(3, 10), total_logp, [0, 3])
    value.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        value.backward()


@pytest.mark.parametrize("bad", [-100, 10])
def test_an_id_outside_the_vocabulary_is_an_error(bad):
    hidden, head, _ = problem(2, 10)
    with pytest.raises(ValueError, match=f"id {bad} is outside"):
        token_stats(hidden, head, torch.tensor([0, bad]))


def test_arguments_that_do_not_fit_are_errors():
    hidden, head, ids = problem(3, 10)
    for offsets in ([], [1, 3], [0, 2], [0, 2, 1, 3]):
        with pytest.raises(ValueError, match="offsets"):
            head_loss(hidden, head, ids, total_logp, offsets)
    with pytest.raises(ValueError, match="integer ids"):
        token_stats(hidden, head, ids[:2])
    with pytest.raises(ValueError, match="top_k"):
        token_stats(hidden, head, ids, top_k=11)
    with pytest.raises(ValueError, match="bias"):
        token_stats(hidden, Head(head.weight, torch.zeros(9)), ids)
    with pytest.raises(ValueError, match="temperature"):
        Head(head.weight, temperature=0)
