"""AdamW on float32 masters of the weights."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engines.options import TrainOptions
from treadle.protocol import Metrics


class Optimizer:
    """Adds gradients up in float32, steps the masters, and rounds them into the model.

    Args:
        parameters: those that train, by name.
        masters: their float32 values. A float32 parameter may be its own master.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], masters: Mapping[str, Tensor], options: TrainOptions
    ) -> None:
        self.masters = masters
        self._parameters = parameters
        self._options = options
        self._gradients: dict[str, Tensor] = {}
        self._adamw = torch.optim.AdamW(
            masters.values(), options.lr, options.betas, weight_decay=options.weight_decay, fused=True
        )
        for name, master in masters.items():
            # Made now, so that a checkpoint loads in place and a lack of memory shows at the start.
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = {"step": master.new_zeros(()), **moments}
            parameters[name].register_post_accumulate_grad_hook(functools.partial(self._collect, name))

    def step(self) -> Metrics:
        """Applies the gradient, unless it is not finite, and clears it."""
        gradients, self._gradients = self._gradients, {}
        norm = float(nn.utils.get_total_norm(gradients.values()))
        finite = math.isfinite(norm)
        if finite:
            limit = self._options.grad_clip
            if limit is not None and norm > limit:
                torch._foreach_mul_(list(gradients.values()), limit / norm)
            # A missing gradient counts as zero, so that the step does not depend on the split.
            for name, master in self.masters.items():
                master.grad = (
                    gradients.pop(name).to(master.device) if name in gradients else torch.zeros_like(master)
                )
            self._adamw.step()
            self._adamw.zero_grad()
            self.refresh_model()
        return {"grad_norm": norm, "skipped_updates": float(not finite), "lr": self._options.lr}

    def discard_gradient(self) -> None:
        self._gradients.clear()

    def state(self) -> dict[str, dict[str, Any]]:
        """The live tensors, under each parameter's name."""
        return {name: self._adamw.state[master] for name, master in self.masters.items()}

    def to(self, device: torch.device) -> None:
        for name, master in self.masters.items():
            if master is not self._parameters[name]:
                master.data = master.data.to(device)
            state = self._adamw.state[master]
            state.update({key: value.to(device) for key, value in state.items()})

    @torch.no_grad()
    def refresh_model(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])

    def _collect(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if name in self._gradients:
            self._gradients[name] += gradient
        else:
            self._gradients[name] = gradient.float()
