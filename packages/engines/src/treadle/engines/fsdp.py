"""The back end that runs transformers' own modules. Unless ranks share a model, it wraps nothing."""

import collections
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from treadle.engines import checkpoint, export, models
from treadle.engines.adapted import AdaptedWeights
from treadle.engines.backend import Backend, Finish, Tensors, lend
from treadle.engines.classifier import Classifier
from treadle.engines.experts import Balance
from treadle.engines.lockstep import Lockstep
from treadle.engines.memory import Costs, MemoryPlan
from treadle.engines.network import HeadKind, Network
from treadle.engines.optimizer import Optimizer
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.packing import MicroBatch, filler
from treadle.engines.ranks import Ranks
from treadle.engines.sharding import Sharding, is_sharded, local
from treadle.engines.ulysses import Ulysses, check_split
from treadle.protocol import UserError


class FsdpBackend(Backend):
    def __init__(
        self,
        model: models.ModelOptions,
        options: EngineOptions,
        device: torch.device,
        head: HeadKind,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, device, ranks)
        self._sharding = Sharding(ranks.shards, device, self._dtype) if ranks.shards.size > 1 else None
        self._read = self._sharding.read if self._sharding else models.read_model
        self._lockstep = Lockstep()
        trains, classifier = isinstance(options, TrainOptions), head == "score"

        if self._sharding:
            loaded = models.place(self._read(model, self._dtype, classifier=classifier), device)
        else:
            loaded = models.read_placed(model, device, classifier=classifier)
        with self._sharding.whole_shapes() if self._sharding else contextlib.nullcontext():
            adapter = models.Adapter(loaded, model) if model.has_adapter else None
        if device.type == "cpu" and not self._sharding and not model.compile:
            models.take_over_linears(loaded)
        self._adapted = AdaptedWeights(adapter, model, self._exact, classifier) if adapter else None
        with self._sharding.streaming(loaded) if self._sharding else contextlib.nullcontext():
            models.adapt(loaded, model, classifier=classifier)
            self.network = Classifier(loaded) if classifier else Network(loaded, head)
            # What a checkpoint holds, also when a frozen engine reads one.
            self._trainable = [name for name, p in self.network.named_parameters() if p.requires_grad]
            if not trains:
                self.network.requires_grad_(False)
            elif not self._trainable:
                raise UserError(f"model.path: {model.path} has no trainable parameters.")
            costs = Costs.of(self.network) if trains else None
        self.config, self.packs = loaded.config, models.packs(loaded)
        coefficient = options.router_aux_coef if isinstance(options, TrainOptions) else 0.0
        self._routers = routers = models.routers_of(loaded, "router_aux_coef" if coefficient else None)
        self.balance = Balance(routers.layers, routers.experts, coefficient, device) if routers else None
        self._filler_token = int(models.probe_tokens(loaded, 1))
        self.ulysses = None
        if ranks.sequence.size > 1:
            check_split(loaded, ranks.sequence.size)
            self.ulysses = Ulysses(ranks.sequence, self._lockstep)

        if adapter:
            start = {n: p.detach().float() for n, p in models.head_of(loaded).items()} if classifier else {}
            masters = {f"model.{name}": value for name, value in (start | adapter.start).items() if trains}
            adapter.start = {}
        else:
            masters = self._read_masters(model, classifier)
        if self._sharding:
            self._sharding.wrap(self.network, masters, self._lockstep)
            costs = costs and costs.beside(self._sharding.working_bytes(self.network))
        self.optimizer: Optimizer | None = None
        if isinstance(options, TrainOptions):
            trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
            masters = {name: local(masters.get(name, parameter)) for name, parameter in trained.items()}
            self.optimizer = Optimizer(trained, masters, options, ranks)
            if not self._sharding:
                self.optimizer.attach_to_linears(self.network)
        self.memory = MemoryPlan(
            device, options, costs, self.optimizer, ranks.world, adapter=model.has_adapter
        )
        if models.compiles(model, loaded):
            models.compile_blocks(loaded)
        self._recomputation = models.Recomputation(models.blocks_of(loaded))

    def run(self, micro_batches: Iterator[MicroBatch], finish: Finish) -> str | None:
        """If any rank runs out of memory, all say why, and hold its pass as their `memory.last_pass`."""
        if self._sharding or self.ulysses:
            micro_batches = self._shared_passes(micro_batches)
        failure = None
        try:
            for micro in micro_batches:
                self._begin_pass(micro)
                self._pass(micro, finish)
        except torch.OutOfMemoryError as error:
            failure = str(error), self.memory.last_pass
        if failure:
            gc.collect()  # only out here is the failed pass freed, which the exception refers to
            if self._sharding or self.ulysses:
                self._keep_in_step(itertools.chain([micro], micro_batches), finish, failure[0])
        if (first := next(filter(None, self._ranks.world.gather(failure)), None)) is None:
            return None
        reason, self.memory.last_pass = first
        return reason

    def weights(self) -> dict[str, Tensor]:
        if self._adapted:
            return self._adapted.shapes(merged=self.merges)
        return {name: parameter.detach() for name, parameter in self.network.model.named_parameters()}

    def send(self, receive: Callable[[Tensors], None]) -> None:
        if self._adapted:
            lend(self._adapted.tensors(self._dtype, merged=self.merges), receive)
        else:
            lend(self._whole(self.weights().items(), self._dtype), receive)

    def export(self, path: Path) -> None:
        model, writes = self.network.model, self._ranks.world.rank == 0
        with self._ranks.world.together():
            if self._adapted:
                if self._ranks.replicas.rank == 0:
                    self._adapted.export(path, getattr(model, "generation_config", None), writes=writes)
            elif self._sharding:
                if self._ranks.replicas.rank == 0:
                    lend(
                        self._whole(export.distinct_state(model).items(), None),
                        lambda tensors: export.write_in_parts(model, tensors, path) if writes else None,
                    )
            elif writes:
                masters = self.optimizer.masters if self.optimizer else {}
                export.write_whole(
                    model, {self.network.get_parameter(n): m for n, m in masters.items()}, path
                )

    def _shared_passes(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """All are laid out before the first runs, so that no rank fails between two of them."""
        queue = collections.deque(micro_batches)
        if self._sharding:  # ranks gather each block together, so they make equally many passes
            missing = max(self._ranks.world.gather(len(queue))) - len(queue)
            queue.extend(self._filler() for _ in range(missing))
        if self.ulysses:
            queue = collections.deque(map(self.ulysses.split, queue))
        return (queue.popleft() for _ in range(len(queue)))  # each keeps its attention's plans until freed

    def _begin_pass(self, micro: MicroBatch, *, again: bool = False) -> None:
        tokens = micro.inputs["input_ids"].numel()
        self._recomputation.count = self.memory.begin_pass(tokens, len(micro.units()))
        self._lockstep.begin_pass(again=again)

    def _pass(self, micro: MicroBatch, finish: Finish) -> None:
        with self._watching(micro.routes) as routed:
            hidden = self.network(sources=micro.sources, **micro.inputs)
            # A filler has no sources, so its sum is a zero that reaches every block.
            loss = finish(micro, hidden) if micro.rows else hidden.sum()
            del hidden
            if loss is not None and torch.is_grad_enabled():
                (loss + self._balance_loss(micro, routed) if routed and micro.rows else loss).backward()
            elif self._sharding:
                self._sharding.end_pass()

    def _watching(self, routes: Tensor | None) -> contextlib.AbstractContextManager[dict[int, models.Routed]]:
        routers = models.routers_of(self.network.model, None if routes is None else "rollout.router_replay")
        if routers and routes is not None and routes.shape[1:] != (routers.layers, routers.top_k):
            raise ValueError(f"routes must be [tokens, {routers.layers}, {routers.top_k}] for this model")
        return routers.watching(routes) if routers else contextlib.nullcontext({})

    def _balance_loss(self, micro: MicroBatch, routed: dict[int, models.Routed]) -> Tensor | float:
        assert self._routers
        assert self.balance
        rows, reduce = micro.owners(), self.ulysses.add_up if self.ulysses else None
        loss: Tensor | float = 0.0
        for layer, (logits, _, chosen) in routed.items():
            probs = self._routers.probabilities(logits[micro.sources])
            loss = loss + self.balance.add(layer, probs, chosen[micro.sources], *rows, reduce)
        return loss

    def _filler(self) -> MicroBatch:
        return filler(self._filler_token, self.packs, self._device)

    def _keep_in_step(self, left: Iterable[MicroBatch], finish: Finish, reason: str) -> None:
        """Makes the collectives that are left of the failed pass, and those of the later ones."""
        if self._sharding:
            if not self._sharding.recovers:
                raise UserError(
                    f"{self._device} ran out of memory, and FSDP in torch {torch.__version__} cannot begin "
                    f"again. Lower micro_batch_tokens, or set recompute.\n{reason}"
                )
            self._sharding.end_pass()
        for index, micro in enumerate(left):
            self._begin_pass(micro, again=index == 0)
            self._pass(self.ulysses.hollow(micro) if self.ulysses else self._filler(), finish)

    def _state(self, *, optimizer: bool, take: Callable[[Tensor], Tensor] = local) -> checkpoint.State:
        parameters = dict(self.network.named_parameters())

        def entry(name: str, tensor: Tensor) -> Tensor:
            if self._sharding and is_sharded(parameters[name]) and tensor.dim():
                return self._sharding.described(take(tensor), parameters[name])
            return take(tensor)

        weights = self.optimizer.masters if self.optimizer else {n: parameters[n] for n in self._trainable}
        state: checkpoint.State = {"weights": {name: entry(name, value) for name, value in weights.items()}}
        if optimizer:
            state["optimizer"] = {
                name: {key: entry(name, value) for key, value in values.items()}
                for name, values in self._optimizer().state().items()
            }
        return state

    def _whole(self, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None) -> Tensors:
        for name, tensor in tensors:
            sharding = self._sharding if is_sharded(tensor) else None
            yield name, sharding.whole(tensor, dtype) if sharding else tensor.detach()

    def _exact(self, name: str) -> Tensor:
        """A whole parameter or buffer of the language model, on the device; if it trains, its master."""
        path, _, leaf = name.rpartition(".")
        tensor = getattr(self.network.model.get_submodule(path), leaf)
        if self._sharding and is_sharded(tensor):
            return self._sharding.whole(tensor, None)
        masters = self.optimizer.masters if self.optimizer else {}
        return masters.get(f"model.{name}", tensor).detach().to(self._device)

    def _read_masters(self, model: models.ModelOptions, classifier: bool) -> dict[str, Tensor]:
        """Reads the model again, since the file may hold more digits than it computes with."""
        named = self.network.named_parameters()
        rounded = [name for name, p in named if p.requires_grad and p.dtype != torch.float32]
        if not rounded:
            return {}
        exact = dict(self._read(model, torch.float32, classifier=classifier).named_parameters(prefix="model"))
        return {name: exact[name] for name in rounded}
