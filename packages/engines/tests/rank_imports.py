"""What every rank of a `RankPool` needs, and is slow to import."""

import tiny_models  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import treadle.engines  # noqa: F401
