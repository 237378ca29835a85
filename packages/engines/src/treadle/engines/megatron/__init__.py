"""The Megatron back end. megatron-core is imported only when an engine opens it."""

from treadle.engines.megatron.opening import check_model, open_backend

__all__ = ["check_model", "open_backend"]
