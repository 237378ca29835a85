"""What a server's sampler knows of the model, without its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from treadle.engines import models
from treadle.protocol import UserError


class Outline:
    def __init__(self, options: models.ModelOptions) -> None:
        self.options = options
        self._config = models.load_config(options)
        self._model = models.empty_model(options)
        self._model.generation_config = models.generation_config(options)
        self.tokenizer = models.load_tokenizer(options)
        self.stop_ids = models.stop_ids(self._model, self.tokenizer)
        self.context = models.context_length(self._config)
        self.vocabulary: int = self._model.get_input_embeddings().weight.shape[0]
        self.shapes = {name: tuple(value.shape) for name, value in self._model.named_parameters()}
        self._routed_layers = models.routed_layers(self._model)

    @property
    def overrides(self) -> dict[str, Any]:
        """The whole new value of each setting that `model.overrides` changes."""
        values = {name: getattr(self._config, name) for name in self.options.overrides}
        return {
            name: value.to_dict() if isinstance(value, transformers.PreTrainedConfig) else value
            for name, value in values.items()
        }

    def routes(self, given: np.ndarray | None, tokens: int) -> np.ndarray:
        """`[tokens, layers with a router, k]`, from a segment's."""
        if given is None:
            raise UserError(
                "rollout.router_replay: the server gives no routes. "
                "Start it with --enable-return-routed-experts."
            )
        config = self._config.get_text_config()
        shape = (tokens, config.num_hidden_layers, getattr(config, "num_experts_per_tok", 0))
        if not self._routed_layers or given.size != np.prod(shape):
            raise UserError(
                f"rollout.router_replay: the server's routes do not fit {type(self._model).__name__}. "
                "Set rollout.backend=native."
            )
        return given.reshape(shape)[:, self._routed_layers].astype(np.int16)

    def as_saved(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In the form of a checkpoint, which servers read. In memory, transformers fuses experts, for one."""
        from transformers.conversion_mapping import get_model_conversion_mapping  # slow to import
        from transformers.core_model_loading import revert_weight_conversion

        if type(self._model.config) is not type(self._config):  # the language model of a larger one
            self._model._weight_conversions = get_model_conversion_mapping(self._model, add_legacy=False)
        saved = revert_weight_conversion(self._model, dict(tensors))
        return saved | models.experts_as_published(self._model, saved)
