"""What every rank needs beside `rank_imports`, and is slow to import."""

import importlib

import torch

for family in ("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
importlib.import_module("transformers.models.auto.modeling_auto")
reader = torch.storage._load_from_bytes
importlib.import_module("treadle.engines.megatron.backend")
torch.storage._load_from_bytes = reader  # or else the tensors that ranks return import Megatron into pytest
