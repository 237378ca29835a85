"""AdamW on float32 masters of the weights."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from treadle.engines.options import TrainOptions
from treadle.engines.ranks import Ranks
from treadle.engines.sharding import is_sharded, local
from treadle.protocol import Metrics

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Adds gradients up in float32 beside the model, steps the masters, and rounds them into the model.

    Args:
        parameters: those that train, by name.
        masters: their float32 values, on any device. That of a float32 parameter may share its memory.
            For a sharded parameter, they and the state have this rank's rows.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        masters: Mapping[str, Tensor],
        options: TrainOptions,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self.masters = dict(masters)
        self._parameters = parameters
        self._options = options
        self._gradients: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._state: dict[str, dict[str, Tensor]] = {}
        for name, parameter in parameters.items():
            if not is_sharded(parameter):  # FSDP adds those up itself
                parameter.register_post_accumulate_grad_hook(functools.partial(self._collect, name))

    def attach_to_linears(self, network: nn.Module) -> None:
        """Lets `kernels.linear` add a weight's gradient straight to its sum."""
        for path, layer in network.named_modules():
            if type(layer) is nn.Linear and (name := f"{path}.weight") in self._parameters:
                vars(layer)["add_product"] = functools.partial(self._add_product, name)

    def step(self, lr: float) -> Metrics:
        """Applies the gradient, unless it is not finite, and clears it."""
        gradients, self._gradients = self._gradients, {}
        norm = self._sum_over_ranks(gradients) if self._ranks.world.size > 1 else _norm(gradients.values())
        finite = math.isfinite(norm)
        if finite:
            limit = self._options.grad_clip
            if gradients and limit is not None and norm > limit:
                torch._foreach_mul_(list(gradients.values()), limit / norm)
            for name, state in self.state().items():
                # A missing gradient counts as zero, so that the step does not depend on the split.
                master = self.masters[name]
                gradient = (
                    gradients.pop(name).to(master.device) if name in gradients else torch.zeros_like(master)
                )
                self._adamw(master, gradient, state, lr)
            self.refresh_model()
        return {"grad_norm": norm, "skipped_updates": float(not finite), "lr": lr}

    def discard_gradient(self) -> None:
        self._gradients.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, dict[str, Any]]:
        """The live tensors, under each parameter's name. They are made at first use, beside the masters."""
        for name, master in self.masters.items():
            if name not in self._state:
                self._state[name] = {"step": master.new_zeros(())} | {
                    key: torch.zeros_like(master) for key in _MOMENTS
                }
        return self._state

    def bytes_to_add(self, device: torch.device) -> int:
        """How much more of `device` the masters and the state would take there."""
        copies = {
            name: (master.device != device and self._parameters[name].dtype != master.dtype)
            + len(_MOMENTS) * (master.device != device or name not in self._state)
            for name, master in self.masters.items()
        }
        return sum(count * self.masters[name].nbytes for name, count in copies.items())

    def to(self, device: torch.device) -> None:
        for name, parameter in self._parameters.items():
            shares = parameter.dtype == torch.float32 and parameter.device == device
            self.masters[name] = local(parameter) if shares else self.masters[name].to(device)
        self._state = {
            name: {k: v.to(device) for k, v in state.items()} for name, state in self._state.items()
        }

    def share_with_model(self, *, anywhere: bool) -> None:
        """After the model has moved, float32 parameters are their own masters again, and free the old."""
        for name, parameter in self._parameters.items():
            if parameter.dtype == torch.float32 and (
                anywhere or parameter.device == self.masters[name].device
            ):
                self.masters[name] = local(parameter)

    def refresh_model(self) -> None:
        for name, parameter in self._parameters.items():
            if (held := local(parameter)).data_ptr() != self.masters[name].data_ptr():
                held.copy_(self.masters[name])

    def _sum_over_ranks(self, gradients: dict[str, Tensor]) -> float:
        """Completes `gradients`, and gives the norm of all shards: the very same number on every rank."""
        counted, sums = [], []
        for name, parameter in self._parameters.items():
            found, parameter.grad = gradients.get(name, parameter.grad), None
            if found is None:
                found = torch.zeros_like(local(parameter), dtype=torch.float32)
            gradients[name] = local(found).contiguous()
            copies = self._ranks.replicas if is_sharded(parameter) else self._ranks.everyone
            if copies.size > 1:
                sums.append(dist.all_reduce(gradients[name], group=copies.handle, async_op=True))
            if copies.rank == 0:
                counted.append(gradients[name])
        for work in sums:
            work.wait()
        return math.hypot(*self._ranks.world.gather(_norm(counted)))

    def _adamw(self, master: Tensor, gradient: Tensor, state: Mapping[str, Tensor], lr: float) -> None:
        """One tensor at a time, so that a host holds only one gradient."""
        beta1, beta2 = self._options.betas
        adamw(
            [master],
            [gradient.contiguous()],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            fused=master.device.type != "npu",  # only some versions of torch_npu have that kernel
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=self._options.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _collect(self, name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:  # it came by `_add_product`
            return
        if name in self._gradients:
            self._gradients[name] += gradient
        elif gradient.is_cpu:
            self._gradients[name] = self._buffer(name).view_as(gradient).copy_(gradient)
        else:
            self._gradients[name] = gradient.float()

    def _add_product(self, name: str, a: Tensor, b: Tensor) -> None:
        if name in self._gradients:
            self._gradients[name].addmm_(a, b)
        else:
            self._gradients[name] = torch.mm(a, b, out=self._buffer(name).view(len(a), -1))

    def _buffer(self, name: str) -> Tensor:
        """All are made at once and for good, since among the activations they would fragment the heap."""
        if not self._buffers:
            sizes = [master.numel() for master in self.masters.values()]
            self._buffers = dict(zip(self.masters, torch.empty(sum(sizes)).split(sizes), strict=True))
        return self._buffers[name]


def _norm(tensors: Iterable[Tensor]) -> float:
    return float(nn.utils.get_total_norm(tensors))
