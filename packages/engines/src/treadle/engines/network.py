"""A causal LM cut before its output layer, so that the engine chooses what to compute from there."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from treadle.engines.models import probe_tokens, single_row
from treadle.kernels import Head

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

HeadKind = Literal["logp", "value", "score"]


class Network(nn.Module):
    """Gives the input of the model's output layer, and describes that layer as a `Head`.

    It calls the whole model, since families do different things just before and after that layer.
    With an output that no `Head` describes, it gives the logits themselves.
    """

    def __init__(self, model: PreTrainedModel, head: HeadKind) -> None:
        super().__init__()
        self.model = model
        self._finish: tuple[float, float | None] | None = None  # the logits' scale and soft cap
        try:
            self._finish = _scale_and_cap(model)
        except Exception as error:  # models fail in every way on inputs that they were not written for
            logger.info("%s computes its own logits: %r", type(model).__name__, error)
        self.value_head = self._new_value_head() if head == "value" else None

    def forward(self, sources: Tensor | None = None, **inputs: Any) -> Tensor:
        """`[sources, features]`, or all positions. They count through the rows of a padded batch in turn."""
        features = self._features(inputs)
        return features if sources is None else features.index_select(0, sources)

    def _features(self, inputs: dict[str, Any]) -> Tensor:
        if self._finish is None:
            return self.model(**inputs).logits.flatten(0, -2)
        taken = []

        def take(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0])
            return args[0][..., :0, :]  # leaves the layer no work

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self.model(**inputs)
        return taken[0].flatten(0, -2)

    def head(self, temperature: float) -> Head:
        if self._finish is None:
            return Head(None, temperature=temperature)
        layer = self.model.get_output_embeddings()
        scale, softcap = self._finish
        return Head(layer.weight, layer.bias, scale=scale, softcap=softcap, temperature=temperature)

    def _new_value_head(self) -> nn.Linear:
        with torch.no_grad():
            features = self(**single_row(self.model, probe_tokens(self.model, 2)))
        if self._finish is not None:
            trains = self.model.get_input_embeddings().weight.requires_grad
            self.model.get_output_embeddings().requires_grad_(False)
            self.model.get_input_embeddings().requires_grad_(trains)  # they may be tied
        layer = nn.Linear(features.shape[-1], 1, device=features.device)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer


@torch.no_grad()
def _scale_and_cap(model: PreTrainedModel) -> tuple[float, float | None]:
    """Finds s and c in `logits = c * tanh(s * x / c)`, by making the output layer return chosen `x`."""
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        raise NotImplementedError("the output layer is not linear")
    x = torch.linspace(-40, 40, layer.out_features, dtype=torch.float64, device="cpu")
    x[:2] = torch.tensor([2.0**-20, 2.0**40])

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return x.to(output.device, torch.float32).expand_as(output).clone()

    inputs = single_row(model, probe_tokens(model, 2))
    with layer.register_forward_hook(replace):
        logits = model(**inputs).logits[0, -1].cpu().double()
    with layer.register_forward_pre_hook(lambda _, args: args[0][..., :0, :]):
        model(**inputs)
    scale = float(logits[0] / x[0])
    cap = float(logits[1]) if logits[1] < scale * x[1] / 2 else None
    expected = scale * x if cap is None else cap * torch.tanh(scale * x / cap)
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-5)
    return scale, cap
