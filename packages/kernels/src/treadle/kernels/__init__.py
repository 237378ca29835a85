"""Fused kernels. Each function picks its implementation from the device of its arguments."""

from treadle.kernels.attention import Segments, attention
from treadle.kernels.frozen_linear import FrozenLinear
from treadle.kernels.head import Head, TokenStats, VocabSplit, head_loss, token_stats
from treadle.kernels.layers import rms_norm, rotary, swiglu
from treadle.kernels.plain_linear import linear
from treadle.kernels.replay import record

__all__ = [
    "FrozenLinear",
    "Head",
    "Segments",
    "TokenStats",
    "VocabSplit",
    "attention",
    "head_loss",
    "linear",
    "record",
    "rms_norm",
    "rotary",
    "swiglu",
    "token_stats",
]
