"""The CUDA paths of attention: their own logic on the CPU, and all of them on a GPU where there is one."""

import functools
import itertools
from pathlib import Path
from typing import Any

import pytest
import torch
import triton_glue
from attention_reference import Case, random_case
from torch import Tensor

from treadle.kernels.attention import Segments, _Attention, attention, decode_triton, varlen
from treadle.kernels.attention.segments import Scoring

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def through(path: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, **options: Any) -> Any:
    return _Attention.apply(path, q, k, v, segments, Scoring(**options))


def flash(q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """What the CUDA operator computes, and the conditions that it sets."""
    query_offsets, key_offsets, max_queries, max_keys, dropout, causal = layout
    assert (dropout, causal, options["window_size_right"]) == (0, True, 0)
    assert (len(q), len(k)) == (query_offsets[-1], key_offsets[-1])
    assert max_queries >= max(query_offsets.diff().max(), 2)
    assert max_keys >= key_offsets.diff().max()
    sequences = [list(range(*span)) for span in itertools.pairwise(key_offsets.tolist())]
    window = options["window_size_left"] + 1 or None
    case = Case(sequences, query_offsets.diff().tolist(), q.shape[1], k.shape[1], d=1, window=window)
    return torch.empty_like(q).copy_(case.reference(q.double() * options["scale"], k.double(), v.double()))


def flash_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...]:
    return flash(q, k, v, rest[:6], options), q.new_zeros(q.shape[1], len(q)), *torch.zeros(3, 2)


def flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    out, lse, *layout = rest[:8]
    assert (out.shape, lse.shape, grad.stride(2)) == (q.shape, (q.shape[1], len(q)), 1)
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        return torch.autograd.grad(flash(q, k, v, tuple(layout), options), (q, k, v), grad)


@pytest.mark.parametrize("seed", range(12))
def test_varlen_matches_dense_attention_over_a_stand_in_operator(seed: int) -> None:
    case = random_case(seed, decode=seed == 0, d=16, dv=16, softcap=None)
    with torch.library._scoped_library("aten", "IMPL") as library:  # so the real schemas check each call
        library.impl("_flash_attention_forward", flash_forward, "AutogradCPU")
        library.impl("_flash_attention_backward", flash_backward, "AutogradCPU")
        case.check(functools.partial(through, varlen), DTYPES[seed % 2], grad=True)


@pytest.mark.parametrize("programs", [1, 24], ids=["whole", "split"])
@pytest.mark.parametrize("seed", range(9))
def test_interpreted_decode_matches_dense_attention(
    monkeypatch: pytest.MonkeyPatch, programs: int, seed: int
) -> None:
    triton_glue.interpret(monkeypatch)
    monkeypatch.setattr(decode_triton, "PROGRAMS", programs)
    random_case(seed, decode=True).check(
        functools.partial(through, decode_triton), DTYPES[seed % 3], grad=False
    )


def test_interpreted_decode_follows_overwritten_buffers(monkeypatch: pytest.MonkeyPatch) -> None:
    triton_glue.interpret(monkeypatch)
    case = Case([list(range(300)), [0]], [1, 1], heads=2, kv_heads=1)
    q, k, v = case.inputs(torch.float32)
    segments = Case([[5], [6] * 299], [1, 1]).segments()
    segments.keys[:300] = torch.arange(300)
    segments.key_offsets[1] = 300  # the second segment is now padding, with no keys
    out = through(decode_triton, q, k, v, segments, **case.options)
    torch.testing.assert_close(out[0], case.reference(q.double(), k.double(), v.double())[0].float())
    assert not out[1].any()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "d", "softcap"),
    [(torch.bfloat16, 16, 8, 128, None), (torch.bfloat16, 8, 4, 256, 50.0), (torch.float32, 9, 3, 64, None)],
    ids=["qwen3", "gemma2", "smollm2"],
)
def test_decode_compiles_without_spills(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path, capability: int,
    dtype: torch.dtype, heads: int, kv_heads: int, d: int, softcap: float | None,
) -> None:  # fmt: skip
    kernels = triton_glue.compile_only(monkeypatch, capability, tmp_path)
    for batch in (4, 256):
        case = Case([[0]] * batch, [1] * batch, heads, kv_heads, d, d, softcap=softcap)
        through(decode_triton, *case.inputs(dtype), case.segments(), **case.options)
    assert {kernel.name for kernel in kernels} == {"_attend", "_merge"}
    for kernel in kernels:
        assert triton_glue.resources(kernel, tmp_path)["STACK"] == 0
        assert kernel.metadata.shared <= 99 * 1024  # the least that a GPU since Ampere offers


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_gpu_training_matches_dense_attention(dtype: torch.dtype, seed: int) -> None:
    flash_shapes = {"d": 64, "dv": 64, "softcap": None} if seed < 6 else {}
    random_case(seed, decode=seed == 0, **flash_shapes).check(attention, dtype, "cuda", grad=True)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("seed", range(9))
def test_gpu_decode_matches_dense_attention(seed: int) -> None:
    random_case(seed, decode=True, longest=3000).check(attention, DTYPES[seed % 3], "cuda", grad=False)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("batch", [3, 256])
def test_a_cuda_graph_replays_decode_with_other_keys(batch: int) -> None:
    case = Case([list(range(i, 2 * i + 100)) for i in range(batch)], [1] * batch, 16, 8, 128, 128)
    q, k, v = case.inputs(torch.bfloat16, "cuda")
    later = case.segments("cuda")
    static = Segments(later.query_offsets, later.query_offsets.clone(), torch.zeros_like(later.keys), 1, 1)
    attention(q, k, v, static, **case.options)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, k, v, static, **case.options)
    static.key_offsets.copy_(later.key_offsets)
    static.keys.copy_(later.keys)
    graph.replay()
    torch.testing.assert_close(
        out.double(), case.reference(q.double(), k.double(), v.double()), atol=3e-2, rtol=0
    )
