"""The Megatron back end on Transformer Engine's real modules, against the FSDP engine on one rank."""

import importlib
import importlib.metadata
import multiprocessing.forkserver
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import tiny_models
import tiny_vision
import torch
from rank_pool import RankPool
from test_megatron_engine import CP, EP, ETP, PP, SMALL, TP, assert_trains_as_fsdp, make, round_trip
from test_vision import image_batch
from with_megatron import NEEDS_MEGATRON, on_cpu

pytestmark = [
    NEEDS_MEGATRON,
    pytest.mark.skipif(
        not any(importlib.metadata.distributions(name="transformer-engine")),
        reason="./bazel test //tests:megatron installs Transformer Engine's Python",
    ),
]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pool():
    forget_imports = multiprocessing.forkserver._forkserver._stop  # other pools' ranks are to be without it
    forget_imports()
    with on_cpu(), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "te_on_cpu")
        ranks = RankPool(4, "megatron_imports")
    yield ranks
    ranks.close()
    forget_imports()


def owners(_, path):
    layers = make(path, TP).backend.network.decoder
    modules = [module for module in layers.modules() if list(module.parameters(recurse=False))]
    return {type(module).__name__ for module in modules}, {type(module).__module__ for module in modules}


def test_every_product_and_norm_of_the_layers_is_transformer_engine_s(pool):
    for names, homes in pool.run(4, owners, tiny_models.folder("qwen3")):
        assert names == {"TEColumnParallelLinear", "TERowParallelLinear", "RMSNorm"}
        assert all("transformer_engine" in home for home in homes)


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", TP | PP | SMALL | {"recompute": True}, {}),
        ("qwen2", TP | CP, {}),
        ("qwen3", TP | SMALL | {"offload_model": True, "megatron": {"fused_residual_rmsnorm": True}}, {}),
        ("qwen3", TP | PP, {"head": "value"}),
        ("qwen3_moe", TP | EP | ETP, {"idle": 1}),
        ("qwen3_moe", PP | EP | SMALL | {"recompute": True}, {"replay": True, "router_aux_coef": 5}),
    ],
    ids=str,
)
def test_it_gives_fsdp_s_outputs_and_gradients(pool, tmp_path, family, layout, options):
    assert_trains_as_fsdp(pool, tmp_path, tiny_models.folder(family), 4, layout, **options)


def test_rows_with_images_train_as_on_fsdp(pool, tmp_path):
    path = tiny_vision.folder("qwen3_vl_moe")
    assert_trains_as_fsdp(pool, tmp_path, path, 4, TP | PP | EP, batch=image_batch(path)[0])


def test_the_export_has_the_model_s_tensors_and_none_of_its_extra_state(pool, tmp_path):
    path = tiny_models.folder("qwen2")
    pool.run(4, round_trip, path, TP | PP, "bfloat16", True, tmp_path)
    files = (safetensors.torch.load_file(f"{folder}/model.safetensors") for folder in (tmp_path, path))
    torch.testing.assert_close(*files, rtol=0, atol=0)


def gpu_command_s_part(_, path):
    kernels = sys.modules["transformer_engine_torch"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.setattr(kernels, "generic_gemm", product := mock.Mock(wraps=kernels.generic_gemm))
        limits = importlib.import_module("limits")
        patch.setattr(limits, "token_rows", lambda rows, length: torch.randint(40, (rows, length)).tolist())
        return limits.megatron(path, 16, rows=2), product.call_count


def test_the_gpu_command_s_part_takes_it_where_it_is_installed(pool):
    ((figures, products),) = pool.run(1, gpu_command_s_part, tiny_models.folder("qwen3", spread=0.02))
    assert products > 0
    assert figures["logp_error"] < 0.01
