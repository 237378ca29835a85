"""The head's Triton kernels: on CUDA where there is a GPU, and otherwise in Triton's interpreter."""

import concurrent.futures
import math
import multiprocessing
import re
import subprocess

import pytest
import torch
from head_reference import check, problem

from treadle.kernels.head import chunk, head_loss, token_stats

triton = pytest.importorskip("triton")
rows_triton = pytest.importorskip("treadle.kernels.head.rows_triton")

# The interpreter computes in NumPy, which warns of the infinities that `tl.where` then discards.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.is_available():
        return "cuda"
    # TRITON_INTERPRET does the same, but only if it is set before anything imports Triton.
    interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda f, *a, **k: interpreted(f.fn)(*a, **k))
    for name in ("moments_kernel", "gradient_kernel"):
        monkeypatch.setattr(rows_triton, name, interpreted(getattr(rows_triton, name).fn))
    monkeypatch.setitem(rows_triton.LAUNCH, "cpu", rows_triton.LAUNCH["cuda"])
    monkeypatch.setattr(chunk, "_passes", lambda _: rows_triton)
    monkeypatch.setattr(chunk, "CPU_TILE", 1 << 20)
    return "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("vocab", "options"),
    [
        (1, {}),
        (77, {"k": 3, "bias": True, "softcap": 2.0, "scale": 0.5}),
        (4097, {"weight": False, "softcap": 30.0, "temperature": 0.6}),
        (9001, {"bias": True, "temperature": 0.6}),
    ],
)
def test_odd_sizes(device, monkeypatch, dtype, vocab, options):
    monkeypatch.setattr(chunk, "MAX_CHUNK_TOKENS", 3)
    check(*problem(5, vocab, dtype=dtype, device=device, **options), [0, 1, 5], top_k=min(2, vocab))


def test_a_real_vocabulary(device):
    check(*problem(2, 151_936, dtype=torch.bfloat16, device=device), [0, 2])


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_extreme_logits(device, softcap):
    hidden, head, ids = problem(5, 5000, weight=False, softcap=softcap, device=device)
    with torch.no_grad():
        hidden[0] += 3e4
        hidden[1] -= 3e4
        hidden[2] *= 1e20
        hidden[3, -1] = 1e4  # the peak rises in the last block
        hidden[4, :4500] = -math.inf  # a whole block is masked
    check(hidden, head, 4500 + ids % 500, [0, 5])


def test_nan_stays_in_its_row(device):
    hidden, head, ids = problem(2, 50, weight=False, device=device)
    with torch.no_grad():
        hidden[0, (ids[0] + 1) % 50] = math.nan
    assert token_stats(hidden, head, ids).logp.isnan().tolist() == [True, False]


def test_no_rows(device):
    check(*problem(0, 50, bias=True, device=device), [0, 0], top_k=2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_extra_gpu_memory_does_not_grow_with_tokens_times_vocabulary():
    def peak(tokens):
        hidden, head, ids = problem(tokens, 151_936, dtype=torch.bfloat16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        head_loss(hidden, head, ids, lambda _a, _b, s: s.logp.sum(), range(0, tokens + 1, 512)).backward()
        return torch.cuda.max_memory_allocated()

    assert peak(32_768) < 1.1 * peak(8192)


def compile_for(capability):
    """What ptxas reports of each variant, with and without the alignment that Triton specialises on."""
    from head_signatures import variants
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    reports = []
    for kernel, types, constants in variants("cuda"):
        signature = types | dict.fromkeys(constants, "constexpr")
        for aligned in (0, 4):
            attributes = {(index,): [["tt.divisibility", 16]] for index in range(aligned)}
            compiled = triton.compile(
                triton.compiler.ASTSource(kernel, signature, constants, attributes),
                GPUTarget("cuda", capability, 32),
                {"num_warps": rows_triton.LAUNCH["cuda"]["num_warps"]},
            )
            ptx = compiled.asm["ptx"]
            architecture = re.search(r"\.target (\w+)", ptx)[1]
            command = [get_ptxas(capability).path, "-v", f"-arch={architecture}", "-o", "/dev/null", "-"]
            reports.append(
                subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
            )
    return reports


def test_compiles_for_sm80_and_sm90_without_spills(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # A new process, because the interpreter leaves its patches on `triton.language`.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        reports = [report for part in pool.map(compile_for, [80, 90]) for report in part]
    assert reports
    for report in reports:
        assert " 0 bytes spill stores, 0 bytes spill loads" in report
