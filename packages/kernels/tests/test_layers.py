"""RMS norm, SwiGLU and the rotary embedding against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from treadle.kernels.layers import rms_norm, rotary, swiglu

quick = settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
shapes = st.tuples(st.sampled_from([(), (0,), (3,), (1, 4), (2, 5), (331,)]), st.integers(2, 200))
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
layouts = st.sampled_from(["contiguous", "half", "alternate"])


def draw(shape, dtype, layout="contiguous"):
    wide = (3 * torch.randn(*shape[:-1], 2 * shape[-1])).to(dtype)
    view = wide[..., ::2] if layout == "alternate" else wide[..., shape[-1] :]
    return (view.clone() if layout == "contiguous" else view).requires_grad_()


def plain_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight


def plain_swiglu(gate, up):
    return gate / (1 + (-gate).exp()) * up


def check(function, plain, arguments, grad):
    exact = [x.detach().double().requires_grad_() for x in arguments]
    result, expected = function(*arguments), plain(*exact)
    with torch.inference_mode():
        assert torch.equal(function(*arguments), result)
    actual = [result, *torch.autograd.grad(result, arguments, grad)]
    tolerance = 1e-5 if grad.dtype == torch.float32 else 2e-2
    for got, want in zip(actual, [expected, *torch.autograd.grad(expected, exact, grad)], strict=True):
        assert got.dtype == grad.dtype
        size = 1 + (want.detach().square().mean().sqrt().item() if want.numel() else 0)
        torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance * size)


@quick
@given(shapes, dtypes, layouts)
def test_rms_norm_matches_float64(implementation, shape, dtype, layout):
    torch.manual_seed(0)
    shape = (*shape[0], shape[1])
    arguments = draw(shape, dtype, layout), draw(shape[-1:], dtype, layout)
    check(lambda x, weight: rms_norm(x, weight, 0.01), plain_norm, arguments, draw(shape, dtype, layout))


@quick
@given(shapes, dtypes, layouts)
def test_swiglu_matches_float64(implementation, shape, dtype, layout):
    torch.manual_seed(0)
    shape = (*shape[0], shape[1])
    check(swiglu, plain_swiglu, (draw(shape, dtype, layout), draw(shape, dtype)), draw(shape, dtype, layout))


def test_swiglu_of_extreme_gates(implementation):
    gate = torch.tensor([-1e30, -100.0, 0.0, 100.0, 1e30], requires_grad=True)
    result = swiglu(gate, torch.ones(5))
    result.sum().backward()
    torch.testing.assert_close(result, gate.relu())
    torch.testing.assert_close(gate.grad, torch.tensor([0, 0, 0.5, 1, 1]))


def test_a_frozen_or_wider_norm_weight(implementation):
    torch.manual_seed(0)
    x, weight = draw((4, 9), torch.float32), torch.randn(9)
    check(lambda x: rms_norm(x, weight, 0.01), lambda x: plain_norm(x, weight), [x], torch.ones(4, 9))
    assert rms_norm(x.bfloat16(), weight, 0.01).dtype == torch.float32


def test_shapes_that_do_not_match_are_errors(implementation):
    with pytest.raises(RuntimeError, match="size"):
        rms_norm(torch.ones(2, 8), torch.ones(4), 0.01)
    with pytest.raises(RuntimeError, match="size"):
        swiglu(torch.ones(2, 8), torch.ones(3, 8))


def test_the_norm_gradient_is_the_same_for_any_number_of_threads():
    x, weight = draw((300, 96), torch.float32), draw((96,), torch.float32)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(torch.autograd.grad(rms_norm(x, weight, 0.01), [x, weight], x))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@quick
@given(st.sampled_from([(), (1, 5), (300,)]), st.integers(1, 5), st.integers(1, 40), dtypes, layouts)
def test_rotary_turns_each_pair_by_its_angles(implementation, rows, heads, half, dtype, layout):
    torch.manual_seed(half)
    cos, sin = torch.randn(2, *rows, 2 * half).to(dtype)

    def plain(x):
        c, s = cos.double()[..., None, :], sin.double()[..., None, :]
        low = x[..., :half] * c[..., :half] - x[..., half:] * s[..., :half]
        return torch.cat([low, x[..., half:] * c[..., half:] + x[..., :half] * s[..., half:]], -1)

    x = draw((*rows, heads, 2 * half), dtype, layout)
    check(lambda x: rotary(x, cos, sin), plain, [x], torch.randn(x.shape).to(dtype))
