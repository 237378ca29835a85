"""vLLM refuses routes under its first model runner, to which `cpu_worker` adds them."""

from types import SimpleNamespace

from vllm.config import VllmConfig

_verify = VllmConfig._verify_aux_output_compatibility


def allow_routes():
    VllmConfig._verify_aux_output_compatibility = lambda self: _verify(
        SimpleNamespace(**vars(self), use_v2_model_runner=True)
    )
