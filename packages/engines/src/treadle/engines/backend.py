"""What an `Engine` asks of a back end, and the saving, loading and moving that all do alike."""

import abc
import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.engines import checkpoint, models
from treadle.engines.experts import Balance
from treadle.engines.memory import MemoryPlan
from treadle.engines.optimizer import Optimizer
from treadle.engines.packing import MicroBatch
from treadle.engines.ranks import Ranks
from treadle.engines.sharding import local
from treadle.engines.ulysses import Ulysses

# Takes a micro-batch and the hidden states or scores at its sources; in training, returns its loss.
Finish = Callable[[MicroBatch, Tensor], Tensor | None]
Tensors = Iterator[tuple[str, Tensor]]

_HOST = torch.device("cpu")


class Backend(abc.ABC):
    """Runs, steps, exports, saves, loads and moves a network. It knows nothing of batches or losses."""

    network: Any  # a module with `head` and `value_head`, as in `Network`, or one that gives scores
    config: Any  # transformers' own
    optimizer: Optimizer | None
    memory: MemoryPlan
    packs: bool
    ulysses: Ulysses | None
    balance: Balance | None = None  # for a mixture of experts, whose routing `run` adds to it
    merges = False  # whether `weights` and `send` give a model with an adapter as a plain one

    def __init__(self, model: models.ModelOptions, device: torch.device, ranks: Ranks) -> None:
        self._dtype = models.compute_dtype(model.dtype, device)
        self._device, self._ranks = device, ranks
        self._saving: list[Future[None]] = []

    @abc.abstractmethod
    def run(self, micro_batches: Iterator[MicroBatch], finish: Finish) -> str | None:
        """Makes the passes. Returns the reason if memory ran out, and they may begin again."""

    @abc.abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The language model's parameters, for their names and whole shapes. A tied one appears once."""

    @abc.abstractmethod
    def send(self, receive: Callable[[Tensors], None]) -> None:
        """Gives `receive` the whole weights as the model computes with them, each when it is asked for."""

    @abc.abstractmethod
    def export(self, path: Path) -> None: ...

    @abc.abstractmethod
    def _state(self, *, optimizer: bool, take: Callable[[Tensor], Tensor] = local) -> checkpoint.State:
        """This rank's part of a checkpoint, made of what `take` gives for each tensor."""

    def spread(self, results: Tensor) -> Tensor:
        """Gives `results` to the ranks that share this one's rows, but on which `finish` is not called."""
        return results

    def save(self, path: str | Path) -> None:
        checkpoint.save(self._state(optimizer=True), path, self._ranks.background)

    def save_in_background(self, path: str | Path) -> Future[None]:
        concurrent.futures.wait(self._saving)  # so that there is one copy at most
        size = 3 * sum(master.nbytes for master in self._optimizer().masters.values())
        if all(self._ranks.world.gather(size < self.memory.spare_host_memory())):
            state = self._state(optimizer=True, take=lambda tensor: tensor.to(_HOST, copy=True))
            self._saving = [checkpoint.save_in_background(state, path, self._ranks.background, self._device)]
            return self._saving[0]
        done: Future[None] = Future()
        try:
            self.save(path)
            done.set_result(None)
        except OSError as error:
            done.set_exception(error)
        return done

    def load(self, path: str | Path, *, optimizer: bool) -> None:
        if self.memory.optimizer_device is None:  # whether it fits the device is not decided yet
            self.to(_HOST, model=False, optimizer=True)
        checkpoint.load(self._state(optimizer=optimizer), path, self._ranks.background)
        if self.optimizer:
            self.optimizer.refresh_model()

    def to(self, device: torch.device, *, model: bool, optimizer: bool) -> None:
        if model:
            self.network.to(device)
            if self.optimizer:
                self.optimizer.share_with_model(anywhere=self.memory.optimizer_device != _HOST)
        if optimizer and self.optimizer:
            self.optimizer.to(device)

    def _optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise ValueError("this engine has no optimizer to save or load")
        return self.optimizer


def lend(tensors: Tensors, receive: Callable[[Tensors], None]) -> None:
    """The other ranks wait for this one in each gather, so all are made, whatever `receive` does."""
    try:
        receive(itertools.chain(tensors))  # unlike a generator, it cannot be closed
    finally:
        collections.deque(tensors, maxlen=0)
