"""The built-in sampler."""

from treadle.rollout.native.sampler import NativeOptions, NativeSampler

__all__ = ["NativeOptions", "NativeSampler"]
