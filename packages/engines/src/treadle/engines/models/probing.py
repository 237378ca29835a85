"""A model is trusted with a fast path only after it gives the plain path's answer on a small input."""

import torch
from torch import Tensor


def probe_tokens(model: torch.nn.Module, count: int) -> Tensor:
    """Ids from the middle of the vocabulary, away from the special ones at its ends."""
    vocabulary = model.config.get_text_config().vocab_size  # type: ignore[union-attr, operator]
    ids = vocabulary // 3 + torch.arange(count) * 7 % max(vocabulary // 3, 1)
    return ids.to(next(model.parameters()).device)


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits differ by no more than rounding in `dtype` explains."""
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-4 if dtype == torch.float32 else 0.08
    finite = expected > torch.finfo(expected.dtype).min  # some models forbid ids this way
    error = (actual.float() - expected.float())[finite].norm()
    return bool(error <= tolerance * expected[finite].float().norm())
