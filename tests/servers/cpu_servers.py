"""The settings under which the real servers run on a CPU."""

import os
from pathlib import Path

_STAND_INS = Path(__file__).absolute().parent / "stand_ins"
_QUIET = {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1", "DO_NOT_TRACK": "1", "PYTHONPYCACHEPREFIX": ""}

PYTHON = os.environ.get("SERVERS_PYTHON") and str(Path(os.environ["SERVERS_PYTHON"]).absolute())

SETTINGS = {
    "vllm": {
        "server_options": {
            "enforce_eager": True,
            "compilation_config": {"custom_ops": ["none"]},
            "worker_cls": "cpu_worker.Worker",
            "kv_cache_memory_bytes": 2**26,
            "block_size": 32,
        },
        "server_env": _QUIET
        | {
            "PYTHONPATH": str(_STAND_INS / "vllm_cpu"),
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker shares the engine's process, as on one GPU
        },
    },
    "sglang": {
        "server_options": {
            "device": "cpu",
            "attention_backend": "torch_native",
            "sampling_backend": "pytorch",
            "grammar_backend": "none",
            "max_total_tokens": 2**15,
        },
        "server_env": _QUIET
        | {
            "PYTHONPATH": str(_STAND_INS / "sglang_cpu"),
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
            "SGLANG_NCCL_SO_PATH": os.devnull,
        },
    },
}
