"""`Engine`: micro-batches, output heads and metrics, for every role and back end."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.engines.fsdp import Finish, FsdpBackend
from treadle.engines.models import ModelOptions, default_device
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.packing import MicroBatch, pack, pad, rows_with_loss
from treadle.kernels import TokenStats, head_loss, token_stats
from treadle.protocol import DataProto, Loss, Metrics, Transport, UserError, Weights

_OUTPUTS = {"logp": ("logp", "entropy", "sum_prob_squared"), "value": ("value",)}


class Engine:
    """A model that reads batches with the token fields `tokens` and `loss_mask`.

    Entry `t` of an output describes token `t`: its log-prob, and the entropy and value of the state
    in which it was chosen. Outputs are computed only under `loss_mask`.

    Args:
        options: `TrainOptions` give it an optimizer.
        head: `logp` for a policy, `value` for a critic.
        temperature: that of sampling. It is part of the policy.
    """

    def __init__(
        self,
        model: ModelOptions,
        options: EngineOptions | None = None,
        *,
        head: Literal["logp", "value"] = "logp",
        temperature: float = 1.0,
        device: torch.device | None = None,
    ) -> None:
        self.device = device or default_device()
        self._options = options or EngineOptions()
        self._head = head
        self._temperature = temperature
        self.backend = FsdpBackend(model, self._options, self.device, value_head=head == "value")
        self.to(torch.device("cpu"), model=self._options.offload_model, optimizer=False)

    @torch.no_grad()
    def infer(self, batch: DataProto, outputs: Collection[str]) -> DataProto:
        """The named outputs as token fields, zero outside `loss_mask`."""
        self._check(outputs)
        size = len(batch.flat("tokens"))
        scored = batch.select("tokens", "loss_mask")
        scored.set_flat("place", torch.arange(size))
        scored = scored.where("loss_mask")
        results = {name: torch.zeros(size, device=self.device) for name in outputs}

        def finish(micro: MicroBatch, hidden: Tensor) -> None:
            part = scored[micro.rows].to(self.device)
            if self._head == "value":
                found = self._values(hidden)
            else:
                head = self.backend.network.head(self._temperature)
                squares = "sum_prob_squared" in outputs
                found = _named(token_stats(hidden, head, part.flat("tokens").long(), sum_squares=squares))
            for name, result in results.items():
                result[part.flat("place")] = found[name]

        with self._on_device():
            self._run(batch, finish)
        return DataProto(batch.offsets, {name: result.cpu() for name, result in results.items()})

    def update(self, batch: DataProto, loss: Loss, lr: float | None = None) -> Metrics:
        """One step, by default at the peak rate. Returns `loss`, its metrics, and the optimizer's."""
        self._check(loss.outputs)
        optimizer = self.backend.optimizer
        if optimizer is None or not isinstance(self._options, TrainOptions):
            raise ValueError("this engine has no optimizer: give it TrainOptions")
        scored = batch.select("tokens", "loss_mask", *loss.fields).where("loss_mask")
        tokens = len(scored.flat("tokens"))
        totals: dict[str, Tensor] = {}

        def evaluate(part: DataProto, outputs: Mapping[str, Tensor]) -> Tensor:
            for name in loss.outputs:
                part.set_flat(name, outputs[name])
            inputs = part.as_padded()
            mask, (value, metrics) = inputs["mask"], loss.function(inputs)
            for name, metric in {"loss": value, **metrics}.items():
                share = metric.detach().where(mask, 0).sum() / tokens if metric.dim() else metric.detach()
                totals[name] = totals.get(name, 0) + share
            return value

        def finish(micro: MicroBatch, hidden: Tensor) -> Tensor:
            part = scored[micro.rows]
            offsets, part = part.offsets.tolist(), part.to(self.device)
            if self._head == "value":
                return evaluate(part, self._values(hidden))
            return head_loss(
                hidden,
                self.backend.network.head(self._temperature),
                part.flat("tokens").long(),
                lambda start, end, stats: evaluate(part[start:end], _named(stats)),
                offsets,
                sum_squares="sum_prob_squared" in loss.outputs,
            )

        def begin() -> None:
            totals.clear()
            optimizer.discard_gradient()

        with self._on_device():
            self.place_optimizer()
            self._run(batch, finish, begin)
            stepped = optimizer.step(self._options.lr if lr is None else lr)
        return {name: float(total) for name, total in totals.items()} | stepped

    def place_optimizer(self) -> None:
        """Takes the optimizer's memory now, so that other engines on the device plan around it."""
        self.backend.memory.place_optimizer()

    def manifest(self, transport: Transport) -> Weights:
        """What `send` will send."""
        return Weights(
            {name: tuple(value.shape) for name, value in self.backend.weights().items()}, transport
        )

    def send(self, weights: Weights) -> None:
        """Sends the current weights, while a sampler's `load` receives them."""
        weights.transport.send(self.backend.weights().items())

    def export(self, path: Path) -> None:
        """Writes the language model, with its float32 masters, as a folder for `from_pretrained`."""
        self.backend.export(path)

    def save(self, path: Path) -> None:
        """Writes the trained weights and the optimizer's state as a distributed checkpoint."""
        self.backend.save(path)

    def load(self, path: Path, *, optimizer: bool = True) -> None:
        """Takes the weights that `save` wrote, and with `optimizer` that state too."""
        self.backend.load(path, optimizer=optimizer)

    def to(self, device: torch.device, *, model: bool = True, optimizer: bool = True) -> None:
        """Parks the model or the optimizer's state elsewhere. Move them back to `self.device` to compute."""
        self.backend.to(device, model=model, optimizer=optimizer)

    def _check(self, outputs: Iterable[str]) -> None:
        if unknown := set(outputs) - set(_OUTPUTS[self._head]):
            raise ValueError(f"a {self._head} head gives {_OUTPUTS[self._head]}, not {sorted(unknown)}")

    def _values(self, hidden: Tensor) -> dict[str, Tensor]:
        assert self.backend.network.value_head is not None
        return {"value": self.backend.network.value_head(hidden.float()).squeeze(-1)}

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        self.to(self.device, model=self._options.offload_model, optimizer=False)
        try:
            yield
        finally:
            self.to(torch.device("cpu"), model=self._options.offload_model, optimizer=False)

    def _run(self, batch: DataProto, finish: Finish, begin: Callable[[], None] = lambda: None) -> None:
        """Passes the whole batch through the model. Out of memory, it begins again on a smaller plan."""
        rows, memory = rows_with_loss(batch), self.backend.memory
        prompt = max((int(row.sources[0]) for row in rows), default=0) if self.backend.packs else 0
        lay_out = pack if self.backend.packs else pad
        while True:
            begin()
            try:
                return self.backend.run(lay_out(rows, memory.token_budget(prompt), self.device), finish)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            # Only out here is the failed pass freed, which the exception refers to.
            gc.collect()
            if not memory.shrink():
                raise UserError(
                    f"One row does not fit in the memory of {self.device}. Lower rollout.max_tokens, "
                    "rollout.cache_tokens or data.max_prompt_tokens, and leave recompute and "
                    f"offload_optimizer at null.\n{reason}"
                )


def _named(stats: TokenStats) -> dict[str, Any]:
    return {"logp": stats.logp, "entropy": stats.entropy, "sum_prob_squared": stats.sum_squares}
