"""The one place that looks at the accelerator."""

import importlib.util
import os
import sys

import torch

from treadle.engines.models.host import host_memory


def default_device() -> torch.device:
    """A CUDA GPU, else an Ascend NPU, else the CPU."""
    cuda = torch.cuda.is_available()
    # Once MindSpeed has loaded, `torch.cuda` answers for the NPU.
    if "torch_npu" in sys.modules or (not cuda and importlib.util.find_spec("torch_npu")):
        npu = importlib.import_module("torch_npu").npu
        if npu.is_available():
            # HCCL's ports are fixed, and an engine and a server may share a device.
            for side in ("HOST", "NPU"):
                os.environ.setdefault(f"HCCL_{side}_SOCKET_PORT_RANGE", "auto")
            return torch.device("npu", npu.current_device())
    return torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")


def collectives(device: torch.device) -> str:
    """The backend for a process group that carries tensors of `device` and of the host."""
    backend = torch.distributed.get_default_backend_for_device(device)
    return backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """The named precision; `auto` is bfloat16 where the device has instructions for it."""
    if name != "auto":
        return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        fast = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    else:
        fast = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if fast else torch.float32


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still allocate on `device`."""
    if device.type == "cpu":
        return host_memory()
    module = torch.get_device_module(device)
    unused = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + unused
