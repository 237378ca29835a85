"""What every rank needs beside `rank_imports`, and is slow to import."""

import importlib

import torch

importlib.import_module("transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe")
reader = torch.storage._load_from_bytes
importlib.import_module("treadle.engines.megatron.backend")
torch.storage._load_from_bytes = reader  # or else the tensors that ranks return import Megatron into pytest
