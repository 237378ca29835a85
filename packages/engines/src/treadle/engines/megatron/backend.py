"""The back end that runs megatron-core's layers under its pipeline schedule."""

import collections
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from treadle.engines import checkpoint, export, models
from treadle.engines.backend import Backend, Finish, Tensors, lend
from treadle.engines.experts import Balance
from treadle.engines.lockstep import Lockstep
from treadle.engines.megatron import settings
from treadle.engines.megatron.boxes import Boxes
from treadle.engines.megatron.mapping import Piece, shares_of
from treadle.engines.megatron.optimizer import DistributedOptimizer
from treadle.engines.megatron.stage import Stage
from treadle.engines.memory import Costs, MemoryPlan
from treadle.engines.network import HeadKind
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.packing import MicroBatch, filler
from treadle.engines.ranks import Group, Ranks
from treadle.engines.reading import read_hollow
from treadle.engines.sharding import local
from treadle.engines.ulysses import Ulysses
from treadle.protocol import UserError


class MegatronBackend(Backend):
    """Everything that enters or leaves it has transformers' names and shapes."""

    packs = True

    def __init__(
        self,
        model: models.ModelOptions,
        options: EngineOptions,
        device: torch.device,
        head: HeadKind,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, device, ranks)
        self._head = head
        self.config = models.load_config(model, classifier=head == "score")
        config = settings.transformer_config(self.config.get_text_config(), options, self._dtype)
        groups = self._groups = settings.process_groups(options, device)
        counts = options.layers_by_stage(config.num_layers)
        first = sum(counts[: groups.pp.rank()])
        self.network = Stage(config, groups, model, range(first, first + counts[groups.pp.rank()]), head)
        trains = isinstance(options, TrainOptions)
        self.network.to(device)

        self._shares = {share.pieces[0].name: share for share in shares_of(self.network)}
        # What a checkpoint holds, also when a frozen engine reads one.
        self._trainable = {key: share for key, share in self._shares.items() if share.parameter.requires_grad}
        if not trains:
            self.network.requires_grad_(False)
        self._pieces: dict[str, list[tuple[str, Piece]]] = collections.defaultdict(list)  # by tensor
        for key, share in self._shares.items():
            for piece in share.pieces:
                self._pieces[piece.name].append((key, piece))
        masters = self._read(model, trains=trains)
        self.optimizer = None
        if isinstance(options, TrainOptions):
            self.optimizer = DistributedOptimizer(self._trainable, masters, options, ranks)
        if config.num_moe_experts:
            coefficient = options.router_aux_coef if isinstance(options, TrainOptions) else 0.0
            self.balance = Balance(config.num_layers, config.num_moe_experts, coefficient, device)
        self._costs = self._estimate(counts) if trains else None
        self.memory = MemoryPlan(device, options, self._costs, self.optimizer, ranks.world)
        self._recomputation = models.Recomputation(self.network.decoder.layers)
        context = Group(groups.cp.size(), groups.cp.rank(), groups.cp)
        self.ulysses = Ulysses(context, Lockstep()) if context.size > 1 else None

    def run(self, micro_batches: Iterator[MicroBatch], finish: Finish) -> None:
        """Ranks exchange tokens for their experts, so all make as many passes, and recompute alike."""
        queue = collections.deque(map(self._slice, micro_batches))
        sizes = self._ranks.world.gather([micro.inputs["input_ids"].numel() for micro in queue])
        if not (count := max(map(len, sizes))):
            return
        queue.extend(self._slice(filler(0, True, self._device)) for _ in range(count - len(queue)))
        recomputed = self.memory.begin_pass(max(size for own in sizes for size in own), 1)
        if self._costs:
            self._recomputation.count = math.ceil(recomputed / self._costs.blocks * len(self.network.layers))

        shape = (self.network.config.num_layers, self.network.config.moe_router_topk)
        if any(m.routes is not None and (not self.balance or m.routes.shape[1:] != shape) for m in queue):
            raise ValueError("routes must be [tokens, layers, k] of a model with experts")

        def step(_: Any, stage: Stage) -> tuple[Tensor, Any]:
            micro = queue.popleft()

            def loss_of(hidden: Tensor) -> tuple[Tensor | None, int, None]:
                # A filler has no sources, so its sum is a zero that reaches every layer.
                loss = finish(micro, hidden) if micro.rows else None
                return hidden.sum() if loss is None else loss, 0, None

            return stage(micro, self.balance), loss_of

        stages = self._groups.pp
        try:
            schedules.get_forward_backward_func(stages.size())(
                forward_step_func=step,
                data_iterator=None,
                model=self.network,
                num_microbatches=count,
                seq_length=0,  # the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
                p2p_communicator=P2PCommunicator(stages, self.network.config),
                pg_collection=self._groups,
            )
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self._device} ran out of memory, and Megatron cannot begin again. Lower "
                f"micro_batch_tokens, or set recompute or offload_optimizer.\n{error}"
            ) from error

    def spread(self, results: Tensor) -> Tensor:
        if (stages := self._groups.pp).size() > 1:
            dist.broadcast(results, group=stages, group_src=stages.size() - 1)
        return results

    def weights(self) -> dict[str, Tensor]:
        return dict(self._hollow.named_parameters())

    def send(self, receive: Callable[[Tensors], None]) -> None:
        lend(self._whole(self._owned(), self._dtype), receive)

    def export(self, path: Path) -> None:
        writes, masters = self._ranks.world.rank == 0, self.optimizer.masters if self.optimizer else {}
        with self._ranks.world.together():
            lend(
                self._whole(self._owned() | masters, self._hollow.dtype),
                lambda tensors: export.write_in_parts(self._hollow, tensors, path) if writes else None,
            )

    def _slice(self, micro: MicroBatch) -> MicroBatch:
        return self.ulysses.split(micro) if self.ulysses else micro

    def _owned(self) -> dict[str, Tensor]:
        return {key: share.parameter.detach() for key, share in self._shares.items() if share.owned}

    def _read(self, options: models.ModelOptions, *, trains: bool) -> dict[str, Tensor]:
        """Fills the parameters. Returns the masters, which are on the host unless they are the parameters."""
        masters = {
            key: value if value.dtype == torch.float32 else torch.zeros(value.shape, device="cpu")
            for key, value in self._owned().items()
            if trains and key in self._trainable
        }

        @torch.no_grad()
        def take(name: str, tensor: Tensor) -> None:
            for key, piece in self._pieces.get(f"model.{name}", ()):
                self._shares[key].parameter.detach()[piece.own].copy_(tensor[piece.whole])
                if key in masters:
                    masters[key][piece.own].copy_(tensor[piece.whole])

        dtype = torch.float32 if trains else self._dtype
        model = self._hollow = read_hollow(options, dtype, take, classifier=self._head == "score")
        if self.network.tied and model.lm_head.weight is not model.get_input_embeddings().weight:
            raise UserError(
                f"model.path: the config of {options.path} ties the output layer to the embeddings, but its "
                "weights differ. Set model.overrides.tie_word_embeddings=false."
            )
        self.network.rotary = model.get_decoder().rotary_emb.to(self._device)
        return masters

    def _whole(self, held: dict[str, Tensor], dtype: torch.dtype) -> Tensors:
        """Each owner writes its pieces among zeros. The ranks add these up as bytes, which changes no bit."""
        if self._head == "value":
            raise ValueError("on Megatron a critic has no output layer, so it is not sent or exported")
        for name, parameter in self.weights().items():
            tensor = torch.zeros(parameter.shape, dtype=dtype, device=self._device)
            for key, piece in self._pieces.get(f"model.{name}", ()):
                if key in held and self._shares[key].counts:
                    tensor[piece.whole].copy_(held[key][piece.own])
            if self._ranks.everyone.size > 1:
                dist.all_reduce(tensor.view(torch.int8), group=self._ranks.everyone.handle)
            yield name, tensor

    def _state(self, *, optimizer: bool, take: Callable[[Tensor], Tensor] = local) -> checkpoint.State:
        shapes = {name: parameter.shape for name, parameter in self._hollow.named_parameters(prefix="model")}

        def described(held: dict[str, Tensor]) -> dict[str, Tensor]:
            found: dict[str, Any] = {}
            for key, tensor in held.items():
                tensor = take(tensor)
                for piece in self._shares[key].pieces:
                    if not tensor.dim() or not piece.whole:
                        found[piece.name] = tensor
                    else:
                        boxes = found.setdefault(piece.name, Boxes(shapes[piece.name], tensor))
                        boxes.hold(piece.whole, tensor[piece.own])
            return found

        parameters = {key: share.parameter.detach() for key, share in self._trainable.items()}
        state: checkpoint.State = {
            "weights": described(self.optimizer.masters if self.optimizer else parameters)
        }
        if optimizer:
            moments = self._optimizer().state()
            state["optimizer"] = {name: {} for name in state["weights"]}
            for kind in next(iter(moments.values()), ()):
                for name, value in described({key: own[kind] for key, own in moments.items()}).items():
                    state["optimizer"][name][kind] = value
        return state

    def _estimate(self, counts: tuple[int, ...]) -> Costs:
        """From the sizes, for the fullest stage: each has a pass under way for every stage from it on."""
        config = self.network.config
        heads = config.kv_channels * (config.num_attention_heads + config.num_query_groups)
        copies = config.moe_router_topk if config.num_moe_experts else 1
        features = (
            8 * config.hidden_size
            + 5 * heads
            + copies * (2 * config.hidden_size + 5 * config.ffn_hidden_size)
        )
        size = self._dtype.itemsize / config.tensor_model_parallel_size
        blocks = max((len(counts) - stage) * count for stage, count in enumerate(counts))
        sizes = [share.parameter.numel() for share in self._shares.values()]
        gradient = max(self._ranks.world.gather(4 * sum(sizes) + 6 * max(sizes)))
        return Costs(blocks, size * features, size * config.hidden_size, gradient)
