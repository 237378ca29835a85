"""Attention on the CPU, against dense float64 attention."""

from collections.abc import Iterator

import pytest
import torch
from attention_reference import Case, random_case

from treadle.kernels import native
from treadle.kernels.attention import Segments, attention

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=[1, 2, 5])
def threads(request: pytest.FixtureRequest) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def group(prompt: int, samples: int, response: int, **options: int) -> Case:
    """A prompt, then samples that continue it."""
    own = torch.arange(prompt, prompt + samples * response).view(samples, -1).tolist()
    return Case([[*range(prompt), *rows] for rows in [[], *own]], [prompt] + [response] * samples, **options)


@each_dtype
@pytest.mark.parametrize("seed", range(24))
def test_output_and_gradients_match_dense_attention(
    implementation: str, dtype: torch.dtype, seed: int
) -> None:
    random_case(seed).check(attention, dtype, grad=True)


@each_dtype
@pytest.mark.parametrize("seed", range(100, 112))
def test_decode_matches_dense_attention(implementation: str, dtype: torch.dtype, seed: int) -> None:
    with torch.inference_mode():
        random_case(seed, decode=True).check(attention, dtype, grad=False)


def test_gradients_are_right_and_repeat_with_any_threads(implementation: str, threads: None) -> None:
    case = group(150, 4, 70, heads=9, kv_heads=3)
    case.check(attention, torch.float32, grad=True)
    inputs = [x.requires_grad_() for x in case.inputs(torch.float32)]
    outs = [attention(*inputs, case.segments(), **case.options) for _ in range(2)]
    first, second = ((out, *torch.autograd.grad(out.sum(), inputs)) for out in outs)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("slope", [-3.0, 0.05, 3.0])
def test_scores_may_lie_far_apart(implementation: str, slope: float) -> None:
    case = Case([list(range(300))], [300], heads=1, kv_heads=1, d=1)
    q, k, v = case.inputs(torch.float32)
    q.fill_(1)
    k[:, 0, 0] = slope * torch.arange(len(k)) - 400
    expected = case.reference(q.double(), k.double(), v.double())
    torch.testing.assert_close(attention(q, k, v, case.segments(), scale=1.0), expected.float())


def test_a_nan_key_reaches_only_the_queries_that_see_it(implementation: str) -> None:
    case = group(5, 2, 4)
    q, k, v = case.inputs(torch.float32)
    k[6] = torch.nan
    out = attention(q, k, v, case.segments(), **case.options)
    assert out.isnan().any(2).any(1).nonzero().flatten().tolist() == [6, 7, 8]


def test_backward_keeps_no_scores_or_gathered_keys(implementation: str) -> None:
    case = group(200, 8, 4)
    inputs = [x.requires_grad_() for x in case.inputs(torch.float32)]
    saved: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        out = attention(*inputs, case.segments(), **case.options)
    assert sum(saved) <= sum(x.numel() for x in (*inputs, out, out[..., 0]))


def test_the_cache_is_never_copied(implementation: str) -> None:
    row = torch.randn(1, 2, 16)
    cache = row.expand(2**31 - 1, 2, 16)  # 256 GiB, if it were copied
    segments = Segments.from_counts(torch.tensor([7, 2**31 - 2]), [2], [1], "cpu")
    torch.testing.assert_close(attention(torch.randn(1, 2, 16), cache, cache, segments, scale=1.0), row)


def test_any_strides_give_the_same_output(implementation: str) -> None:
    case = group(9, 2, 4)
    inputs = case.inputs(torch.float32)
    strided = attention(*(x.mT.contiguous().mT for x in inputs), case.segments(), **case.options)
    torch.testing.assert_close(strided, attention(*inputs, case.segments(), **case.options))


def test_no_segments_give_no_output_and_zero_gradients(implementation: str) -> None:
    case = Case([], [])
    q, k, v = (x.requires_grad_() for x in case.inputs(torch.float32))
    out = attention(q, k, v, case.segments(), **case.options)
    assert out.shape == (0, case.heads, case.dv)
    assert not torch.autograd.grad(out.sum(), k)[0].any()


@pytest.mark.parametrize(("key_counts", "query_counts"), [([2], [3]), ([2], [0]), ([5], [1]), ([1, 1], [1])])
def test_impossible_counts_are_refused(key_counts: list[int], query_counts: list[int]) -> None:
    with pytest.raises(ValueError, match=r"keys|zip"):
        Segments.from_counts(torch.arange(4), key_counts, query_counts, "cpu")


def test_mismatched_arguments_are_refused() -> None:
    case = group(3, 1, 2)
    q, k, v = case.inputs(torch.float32)
    for inputs in [(q[:, :5], k, v), (q, k[..., :8], v), (q, k, v[:4]), (q, k.bfloat16(), v)]:
        with pytest.raises(ValueError, match="q, k and v"):
            attention(*inputs, case.segments(), scale=1.0)
    with pytest.raises(ValueError, match="window"):
        attention(q, k, v, case.segments(), scale=1.0, window=0)


@pytest.mark.skipif(native.extension() is None, reason="the extension is not built")
@pytest.mark.parametrize(
    "indices",
    [
        ([0, 2], [0, 2], [0, 4]),
        ([0, 2], [0, 2], [0, -1]),
        ([0, 2], [0, 3], [0, 1]),
        ([0, 2], [0, 1], [0, 1]),
        ([0, 3], [0, 3], [0, 1, 2]),
    ],
)
def test_the_extension_refuses_indices_outside_its_tensors(indices: tuple[list[int], ...]) -> None:
    query_offsets, key_offsets, keys = (torch.tensor(x, dtype=torch.int32) for x in indices)
    segments, kv = Segments(query_offsets, key_offsets, keys, 3, 3), torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match="key"):
        attention(torch.zeros(2, 1, 8), kv, kv, segments, scale=1.0)
