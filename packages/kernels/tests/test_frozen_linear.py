"""FrozenLinear against a float64 product."""

import random

import pytest
import torch
from torch import Tensor

from treadle.kernels import FrozenLinear

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def check(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    expected = x.double() @ weight.to(x.dtype).double().T + (0 if bias is None else bias.to(x.dtype).double())
    tolerance = 1e-4 if x.dtype == torch.float32 else 2e-2
    assert (y.dtype, y.is_contiguous()) == (x.dtype, True)
    torch.testing.assert_close(y.double(), expected, atol=tolerance, rtol=tolerance)


@each_dtype
@pytest.mark.parametrize("seed", range(16))
def test_output_matches_a_float64_product(implementation: str, dtype: torch.dtype, seed: int) -> None:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    out, depth = rng.choice([1, 13, 64, 200]), rng.choice([1, 7, 96, 301])
    weight = rng.choice([torch.randn(out, depth), torch.randn(depth, out).T]).to(dtype) * depth**-0.5
    bias = rng.choice([None, torch.randn(out, dtype=dtype)])
    layer = FrozenLinear(weight, bias)
    for leading in [(), (0,), (rng.randint(1, 13),), (2, 3), (rng.randint(190, 420),)]:
        x = torch.randn(*leading, depth + 2, dtype=dtype)[..., 1:-1]
        check(layer(x), x, weight, bias)


@each_dtype
def test_load_casts_and_keeps_its_own_copy(implementation: str, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    with torch.inference_mode():
        layer = FrozenLinear(torch.zeros(70, 24, dtype=dtype), torch.zeros(70, dtype=dtype))
    source, x = torch.nn.Linear(24, 70), torch.randn(5, 24, dtype=dtype)
    layer.load(source.weight, source.bias)
    weight, bias = source.weight.detach().clone(), source.bias.detach().clone()
    source.reset_parameters()
    assert not layer(x).requires_grad
    check(layer(x), x, weight, bias)


def test_mismatched_arguments_are_refused(implementation: str) -> None:
    layer = FrozenLinear(torch.zeros(4, 3), None)
    for weight, bias in [(torch.zeros(1, 3), None), (torch.zeros(4, 3), torch.zeros(4))]:
        with pytest.raises(ValueError, match="shapes"):
            layer.load(weight, bias)
    for x in [torch.zeros(2, 4), torch.zeros(2, 3, dtype=torch.float64)]:
        with pytest.raises(ValueError, match="input"):
            layer(x)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_sees_loaded_weights() -> None:
    x, weight = (torch.randn(32, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    layer, graph = FrozenLinear(torch.zeros_like(weight), None), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load(weight, None)
    graph.replay()
    check(y, x, weight, None)
