"""The weights of a model with an adapter, as samplers and exports take them."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from treadle.engines import export, models
from treadle.engines.backend import Tensors, lend
from treadle.engines.options import EngineOptions


def check_adapter_layout(model: models.ModelOptions, options: EngineOptions) -> None:
    """Raises for a key of `options` that does not go with the model's adapter."""
    if model.has_adapter and options.backend != "fsdp":
        raise ValueError("backend: LoRA needs fsdp.")
    if model.has_adapter and options.offload_model:
        raise ValueError("offload_model: with LoRA all roles share one base, which stays. Leave it out.")
    if model.quantize and (options.shard_size or 1) > 1:
        raise ValueError("shard_size: a base in 4 bits cannot be sharded. Leave it out.")


class AdaptedWeights:
    """`exact` gives a whole tensor of the adapted model by name, and may be a call that all ranks make."""

    def __init__(
        self,
        adapter: models.Adapter,
        options: models.ModelOptions,
        exact: Callable[[str], Tensor],
        classifier: bool,
    ) -> None:
        self._adapter, self._options, self._exact = adapter, options, exact
        self._plain = models.empty_model(options, untied=adapter.on_tied_head, classifier=classifier)
        # A classifier's labels and pad id are in its config, and an adapter's folder has none.
        self._exports_adapter = options.lora_export == "adapter" and not classifier

    def shapes(self, *, merged: bool) -> dict[str, Tensor]:
        """The adapter's parameters, or those of the plain model, without their values."""
        return dict(self._plain.named_parameters() if merged else self._adapter.parameters().items())

    def tensors(self, dtype: torch.dtype, *, merged: bool) -> Tensors:
        for name in self.shapes(merged=merged):
            yield name, (self._adapter.merged(name, self._exact) if merged else self._exact(name)).to(dtype)

    def export(self, path: Path, generation_config: object, *, writes: bool) -> None:
        if self._exports_adapter:
            tensors = dict(self.tensors(torch.float32, merged=False))
            if writes:
                with export.writing(path):
                    self._adapter.write(tensors, self._options.path, path)
            return
        merged = (
            (name, self._adapter.merged(name, self._exact).to(tensor.dtype))
            for name, tensor in export.distinct_state(self._plain).items()
        )
        self._plain.generation_config = generation_config
        lend(merged, lambda parts: export.write_in_parts(self._plain, parts, path) if writes else None)
