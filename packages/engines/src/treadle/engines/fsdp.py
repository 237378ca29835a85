"""The back end that runs transformers' own modules. On one rank it wraps nothing."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.engines import models
from treadle.engines.memory import Costs, MemoryPlan
from treadle.engines.network import Network
from treadle.engines.optimizer import Optimizer
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.packing import MicroBatch
from treadle.protocol import UserError

# Takes a micro-batch and the hidden states at its sources; in training, returns its loss.
Finish = Callable[[MicroBatch, Tensor], Tensor | None]


class FsdpBackend:
    """Runs, steps, exports, saves, loads and moves a network. It knows nothing of batches or losses."""

    def __init__(
        self, model: models.ModelOptions, options: EngineOptions, device: torch.device, value_head: bool
    ) -> None:
        self.network = Network(models.load_model(model, device), value_head=value_head)
        self.packs = models.packs(self.network.model)
        self.optimizer: Optimizer | None = None
        if isinstance(options, TrainOptions):
            self.optimizer = self._new_optimizer(model, options)
        else:
            self.network.requires_grad_(False)
        costs = Costs.of(self.network) if self.optimizer else None
        self.memory = MemoryPlan(device, options, costs, self.optimizer)
        if models.compiles(model, self.network.model):
            models.compile_blocks(self.network.model)
        self._recomputation = models.Recomputation(self.network.model)

    def run(self, micro_batches: Iterable[MicroBatch], finish: Finish) -> None:
        for micro in micro_batches:
            self._recomputation.count = self.memory.begin_pass(
                micro.inputs["input_ids"].numel(), len(micro.rows)
            )
            loss = finish(micro, self.network(**micro.inputs).index_select(0, micro.sources))
            if loss is not None:
                loss.backward()
            del loss  # its graph's small nodes would keep the freed activations from merging in the heap

    def weights(self) -> dict[str, Tensor]:
        """The language model's parameters as it computes with them. A tied one appears once."""
        return {name: parameter.detach() for name, parameter in self.network.model.named_parameters()}

    def export(self, path: Path) -> None:
        model, masters = self.network.model, self.optimizer.masters if self.optimizer else {}
        trained = {self.network.get_parameter(name): master for name, master in masters.items()}
        rounded = {parameter: parameter.data for parameter in trained}
        generation = model.generation_config
        try:
            for parameter, master in trained.items():
                parameter.data = master
            # Some versions of transformers refuse to save a generation config that they load.
            model.generation_config = type(generation)()
            model.save_pretrained(path)
            generation.to_json_file(path / "generation_config.json")
        finally:
            model.generation_config = generation
            for parameter, data in rounded.items():
                parameter.data = data

    def save(self, path: Path) -> None:
        self._checkpoint("save", path, optimizer=True)

    def load(self, path: Path, *, optimizer: bool) -> None:
        if self.memory.optimizer_device is None:  # whether it fits the device is not decided yet
            self.to(torch.device("cpu"), model=False, optimizer=True)
        self._checkpoint("load", path, optimizer=optimizer)
        if self.optimizer:
            self.optimizer.refresh_model()

    def to(self, device: torch.device, *, model: bool, optimizer: bool) -> None:
        if model:
            self.network.to(device)
        if optimizer and self.optimizer:
            self.optimizer.to(device)

    def _checkpoint(self, action: str, path: Path, *, optimizer: bool) -> None:
        import torch.distributed.checkpoint as dcp  # slow to import

        own = {name: parameter.detach() for name, parameter in self.network.named_parameters()}
        state: dict[str, Any] = {"weights": self.optimizer.masters if self.optimizer else own}
        if optimizer:
            if self.optimizer is None:
                raise ValueError(f"this engine has no optimizer to {action}")
            state["optimizer"] = self.optimizer.state()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                getattr(dcp, action)(state, checkpoint_id=path, no_dist=True)
            except dcp.CheckpointException as error:  # it is no Exception, and wraps the one that matters
                cause, _ = next(iter(error.failures.values()))
                raise OSError(f"cannot {action} {path}: {cause!r}") from cause

    def _new_optimizer(self, model: models.ModelOptions, options: TrainOptions) -> Optimizer:
        parameters = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        if not parameters:
            raise UserError(f"model.path: {model.path} has no trainable parameters.")
        masters = {name: parameter.detach() for name, parameter in parameters.items()}
        if rounded := [name for name, master in masters.items() if master.dtype != torch.float32]:
            # Read again, since the file may hold more digits than the model computes with.
            exact = dict(models.read_model(model, torch.float32).named_parameters(prefix="model"))
            masters |= {name: exact[name].detach() for name in rounded}
        return Optimizer(parameters, masters, options)
