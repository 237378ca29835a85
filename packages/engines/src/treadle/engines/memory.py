"""Fits training into the device's memory.

It gives up speed in this order, each only as far as needed: smaller micro-batches, recomputing
blocks, and keeping the optimizer on the host.
"""

import dataclasses
import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engines.models import blocks_of, context_length, free_memory, probe_tokens, single_row
from treadle.engines.network import Network
from treadle.engines.optimizer import Optimizer
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.ranks import Group

_HOST = torch.device("cpu")
_ALONE = Group()
_USABLE = 0.85  # of free memory; the rest is for fragmentation and for short-lived tensors
_SPARE = 0.7  # of free host memory
_SMALLEST_PASS = 4096  # tokens for which the optimizer must leave room


@dataclass(frozen=True)
class Costs:
    """What training a network takes, in bytes."""

    blocks: int
    block: float  # a token, of what one block saves for the backward pass
    block_input: float  # a token, of what it saves instead when it is recomputed
    gradient: int  # all of it, with the output head's own copy

    @classmethod
    def of(cls, network: Network) -> "Costs":
        """Measures what a short forward pass saves."""
        model = network.model
        tokens = probe_tokens(model, min(64, context_length(model.config) or 64))
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                # Kept, so that no later tensor takes its address.
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
            network(**single_row(model, tokens))
        blocks = max(len(blocks_of(model)), 1)
        total = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        embedding = model.get_input_embeddings().weight
        trained = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        return cls(
            blocks, total / blocks / len(tokens), embedding[0].nbytes, 4 * trained + 6 * embedding.numel()
        )

    def beside(self, buffers: int) -> "Costs":
        return dataclasses.replace(self, gradient=self.gradient + buffers)

    def activations(self, tokens: int, recomputed: int) -> float:
        """One block more is alive while it is differentiated."""
        return tokens * ((self.blocks - recomputed + 1) * self.block + recomputed * self.block_input)

    def room(self, free: float) -> float:
        """What is left for activations."""
        return _USABLE * free - self.gradient

    def optimizer_fits(self, free: float, optimizer: int) -> bool:
        return self.room(free - optimizer) >= self.activations(_SMALLEST_PASS, self.blocks)

    def most_tokens(self, room: float) -> int:
        """The largest micro-batch that needs no recomputation."""
        return max(int(room / self.activations(1, 0)), 1)

    def recomputed(self, room: float, tokens: int) -> int:
        """The fewest blocks to recompute for a micro-batch to fit, or all if it does not."""
        excess = self.activations(tokens, 0) - room
        saving = tokens * max(self.block - self.block_input, 1)
        return min(max(math.ceil(excess / saving), 0), self.blocks)


class MemoryPlan:
    """The choices for one engine. They are made at first use, when every role has loaded its model.

    Args:
        costs, optimizer: None for an engine that only infers.
        ranks: they all make the same choices, those that suit the rank with the least memory.
        adapter: whether only an adapter trains.
    """

    def __init__(
        self,
        device: torch.device,
        options: EngineOptions,
        costs: Costs | None,
        optimizer: Optimizer | None,
        ranks: Group = _ALONE,
        *,
        adapter: bool = False,
    ) -> None:
        self._adapter = adapter
        self._ranks = ranks
        self._device = device
        self._costs = costs
        self._optimizer = optimizer
        self._asked_tokens = options.micro_batch_tokens
        self._recompute = options.recompute if isinstance(options, TrainOptions) else False
        self._offload = options.offload_optimizer if isinstance(options, TrainOptions) else False
        self.optimizer_device: torch.device | None = None
        self._room: float | None = None
        self._token_limit = sys.maxsize  # lowered when memory runs out
        self.last_pass = (0, 0, 0)  # its tokens, units and recomputed blocks

    def place_optimizer(self) -> None:
        """Engines that share a device all do this before any of them computes."""
        if self._optimizer is None or self._costs is None or self.optimizer_device is not None:
            return
        needed = self._optimizer.bytes_to_add(self._device)
        fits = all(self._ranks.gather(self._costs.optimizer_fits(free_memory(self._device), needed)))
        self._move_optimizer(_HOST if self._offload or (self._offload is None and not fits) else self._device)

    def token_budget(self, prompt: int) -> int:
        """The size of a micro-batch, where `prompt` is the longest prefix that rows may share."""
        if self._costs and self._recompute is None:
            self._measured_room()  # all ranks measure together, and one without rows begins no pass
        if self._asked_tokens:
            return min(self._asked_tokens, self._token_limit)
        # Past these sizes the products run no faster. A longer prompt is repeated in fewer passes.
        # Each pass also adds to the whole gradient. An adapter's is small, so its passes may be.
        least = min(max(384, 6 * prompt), 1408) if self._adapter else 1408
        budget = max(least, min(3 * prompt, 4096)) if self._device.type == "cpu" else 16384
        if self._costs and not self._recompute:
            # Passes too small to share a prompt, or to fill the device, cost more than recomputation.
            floor = 0 if self._recompute is False else max(2 * prompt, budget // 8)
            budget = min(budget, max(self._costs.most_tokens(self._measured_room()), floor))
        return min(budget, self._token_limit)

    def begin_pass(self, tokens: int, units: int) -> int:
        """How many blocks to recompute."""
        count = 0
        if self._costs and self._recompute is not False:
            count = self._costs.recomputed(0 if self._recompute else self._measured_room(), tokens)
        self.last_pass = (tokens, units, count)
        return count

    def spare_host_memory(self) -> float:
        """What may be taken for a while, without starving the passes or anything else on the host."""
        passes = self._costs.activations(_SMALLEST_PASS, 0) if self._costs and self._device == _HOST else 0
        return _SPARE * (free_memory(_HOST) - passes)

    def shrink(self) -> bool:
        """Plans for less memory than the last pass ran out of. False if there is no way left."""
        tokens, units, recomputed = self.last_pass
        if units > 1:
            self._token_limit = tokens // 2
        elif self._costs and self._recompute is None and recomputed < self._costs.blocks:
            self._room = self._costs.activations(tokens, recomputed) / 2
        elif self._offload is None and self.optimizer_device != _HOST:
            self._move_optimizer(_HOST)
            # What was given up before may now be affordable.
            self._room, self._token_limit = None, sys.maxsize
        else:
            return False
        return True

    def _move_optimizer(self, device: torch.device) -> None:
        assert self._optimizer is not None
        self.optimizer_device = device
        self._optimizer.to(device)
        self._optimizer.state()

    def _measured_room(self) -> float:
        if self._room is None:
            assert self._costs is not None
            self.place_optimizer()
            self._room = min(self._ranks.gather(self._costs.room(free_memory(self._device))))
        return self._room
