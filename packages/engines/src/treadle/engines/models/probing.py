"""A model is trusted with a fast path only after it gives the plain path's answer on a small input."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def probe_tokens(model: PreTrainedModel, count: int) -> Tensor:
    """Ids from the middle of the vocabulary, away from the special ones at its ends."""
    vocabulary = model.config.get_text_config().vocab_size
    ids = vocabulary // 3 + torch.arange(count) * 7 % max(vocabulary // 3, 1)
    return ids.to(model.device)


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits differ by no more than rounding in `dtype` explains."""
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-4 if dtype == torch.float32 else 0.08
    finite = expected > torch.finfo(expected.dtype).min  # some models forbid ids this way
    error = (actual.float() - expected.float())[finite].norm()
    return bool(error <= tolerance * expected[finite].float().norm())


@torch.no_grad()
def is_causal(model: PreTrainedModel) -> bool:
    """transformers also loads encoders, such as BERT, as causal language models."""
    tokens = probe_tokens(model, 10)
    rows = torch.stack([tokens[:6], torch.cat([tokens[:2], tokens[6:]])])
    first, second = model(input_ids=rows, use_cache=False).logits[:, :2]
    return agree(first, second, model.dtype)
