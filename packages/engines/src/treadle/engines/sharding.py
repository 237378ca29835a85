"""Spreads a model over ranks with FSDP2. No rank holds all of it at any time, loading included."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.lockstep import Counted, Lockstep, all_gather, reduce_scatter
from treadle.engines.ranks import Group
from treadle.engines.reading import as_each_loads

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # DTensor is slow to import, and one rank never needs it


def local(tensor: Any) -> Tensor:
    """This rank's rows of a tensor, without a graph."""
    with torch.no_grad():
        return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


class Sharding:
    """One model's way through `read`, `streaming` and `wrap`. Each tensor is cut along its first dimension.

    Scalars, and parameters that compute in another precision than the rest, stay whole on every rank.
    """

    def __init__(self, group: Group, device: torch.device, dtype: torch.dtype) -> None:
        self._group = group
        self._device = device
        self._dtype = dtype
        self._lengths: dict[Tensor, int] = {}  # of the parameters that are cut, until FSDP takes them
        self._root: Any = None

    def read(
        self, options: models.ModelOptions, dtype: torch.dtype, *, classifier: bool = False
    ) -> PreTrainedModel:
        """`models.read_model`, with each parameter cut as soon as transformers has converted it."""
        config = models.load_config(options, classifier=classifier).get_text_config()

        def cut(module: nn.Module, _: str, parameter: nn.Parameter) -> None:
            # transformers goes on to compare and index the embeddings.
            embeds = isinstance(module, nn.Embedding) or parameter.shape[:1] == (config.vocab_size,)
            if parameter.dim() and not embeds and parameter not in self._lengths:
                self._lengths[parameter] = len(parameter)
                size = self._shard_length(len(parameter))
                parameter.data = _padded(parameter.data[self._group.rank * size :][:size], size)
                _trim_heap()

        with as_each_loads(cut):
            return models.read_model(options, dtype, classifier=classifier)

    @contextlib.contextmanager
    def whole_shapes(self) -> Iterator[None]:
        """Shows the parameters of a model from `read` with their true shapes, but not their values."""
        shards = {parameter: parameter.data for parameter in self._lengths}
        try:
            for parameter, length in self._lengths.items():
                parameter.data = parameter.data[:1].expand(length, *parameter.shape[1:])
            yield
        finally:
            for parameter, shard in shards.items():
                parameter.data = shard

    @contextlib.contextmanager
    def streaming(self, model: PreTrainedModel) -> Iterator[None]:
        """Lets a model from `read` run the probes: a block is whole only while it runs.

        FSDP cannot do this, since it does not outlive the exception with which a probe may end.
        """
        blocks = _blocks(model)
        inside = {parameter for block in blocks for parameter in block.parameters()}
        for parameter in model.parameters():
            if parameter not in inside:
                parameter.data = self._take_whole(parameter)
        parked: dict[Tensor, Tensor] = {}

        def enter(block: nn.Module, _: Any) -> None:
            for parameter in block.parameters():
                if parameter in self._lengths:
                    parked[parameter] = parameter.data
                    parameter.data = self._gather(parameter.data, self._lengths[parameter])

        def leave(*_: Any) -> None:
            while parked:
                parameter, shard = parked.popitem()
                parameter.data = shard
            _trim_heap()

        with contextlib.ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(enter))
                hooks.enter_context(block.register_forward_hook(leave, always_call=True))
            yield

    def wrap(self, network: Any, masters: dict[str, Tensor], lockstep: Lockstep) -> None:
        """Hands the network to FSDP. Its shards are the masters, so it takes them out of `masters`."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        names = {parameter: name for name, parameter in network.named_parameters()}
        whole = {p for p in names if not p.dim() or p.dtype != self._dtype}
        whole |= names.keys() - set(network.model.parameters())  # a head that runs after the network
        policy = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        for unit in (*_blocks(network.model), network):
            own = [parameter for parameter in unit.parameters() if parameter in names]  # not yet FSDP's
            for parameter in own:
                source = parameter if parameter in whole else masters.pop(names[parameter], parameter)
                parameter.data = self._take_whole(source)
                if source is not parameter:
                    source.data = source.new_empty(0)  # its model may not be collected yet
            # The output layer is used after the network's forward pass, so the root stays whole.
            wrapped: Any = fully_shard(
                unit,
                mesh=_mesh(self._group, self._device.type),
                reshard_after_forward=unit is not network,
                mp_policy=policy,
                ignored_params=whole,
            )
            wrapped.set_gradient_divide_factor(1.0)
            wrapped.set_force_sum_reduction_for_comms(True)
            wrapped.set_custom_all_gather(Counted(lockstep, all_gather))
            wrapped.set_custom_reduce_scatter(Counted(lockstep, reduce_scatter))
            for parameter in set(own) - whole:
                parameter.data = parameter.new_empty(0)  # `names` keeps it alive
            _trim_heap()
        self._root = network
        self._lengths.clear()
        _reduce_unused_parameters(network, whole)

    @property
    def recovers(self) -> bool:
        """Whether this version of FSDP can go on after a pass that has failed."""
        return hasattr(self._root, "reset_iter_state")

    def end_pass(self) -> None:
        """For one that no backward pass has ended. Frees whole weights, and FSDP's notes of the pass."""
        if self.recovers:
            self._root.reset_iter_state()
        self._root.reshard()

    def whole(self, sharded: Tensor, dtype: torch.dtype | None) -> Tensor:
        return self._gather(local(sharded).to(self._device, dtype), len(sharded))

    def described(self, tensor: Tensor, like: Tensor) -> Tensor:
        """`tensor`, in the same memory, as this rank's rows of something shaped like a sharded parameter."""
        from torch.distributed.tensor import DTensor, Shard

        mesh = _mesh(self._group, tensor.device.type)
        return DTensor.from_local(tensor, mesh, [Shard(0)], shape=like.shape, stride=like.stride())

    def working_bytes(self, network: Any) -> int:
        """What FSDP takes in a backward pass, beside the shards: whole weights, gradients and buffers."""
        blocks = [sum(p.numel() for p in block.parameters()) for block in _blocks(network.model)]
        rest = sum(parameter.numel() for parameter in network.parameters()) - sum(blocks)
        return (4 * self._dtype.itemsize + 8) * max(blocks, default=0) + (2 * self._dtype.itemsize + 4) * rest

    def _shard_length(self, length: int) -> int:
        return -(-length // self._group.size)

    def _take_whole(self, parameter: Tensor) -> Tensor:
        data = parameter.data.to(self._device)
        if (length := self._lengths.pop(parameter, None)) is None:
            return data.contiguous()
        return self._gather(data, length)

    def _gather(self, shard: Tensor, length: int) -> Tensor:
        size = self._shard_length(length)
        whole = shard.new_empty(size * self._group.size, *shard.shape[1:])
        shard = shard.contiguous() if len(shard) == size else _padded(shard, size)
        all_gather(whole, shard, self._group.handle)
        return whole[:length]


def _blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Those that are gathered one by one: each has weights that nothing else uses."""
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    return [block for block in models.blocks_of(model) if all(uses[p] == 1 for p in block.parameters())]


def _reduce_unused_parameters(network: Any, whole: set[Tensor]) -> None:
    """FSDP reduces only the gradients that exist, so ranks that used different experts would not match.

    The missing ones become zeros when the backward pass reaches a block's input, or the embeddings.
    """

    def fill(parameters: Iterable[Tensor], _: Tensor) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def watch(tensors: Iterable[Any], parameters: Iterable[Tensor]) -> None:
        first = next((x for x in tensors if isinstance(x, Tensor) and x.requires_grad), None)
        if first is not None and torch.is_grad_enabled():
            reduced = [p for p in parameters if p.requires_grad and p not in whole]
            first.register_hook(functools.partial(fill, reduced))

    def before(block: nn.Module, args: Any, kwargs: Any) -> None:
        watch((*args, *kwargs.values()), block.parameters())

    def after(embedding: Any, _: Any, output: Tensor) -> None:
        watch([output], (p for p in network.parameters() if not is_sharded(p) and p is not embedding.weight))

    for block in _blocks(network.model):
        block.register_forward_pre_hook(before, with_kwargs=True)
    network.model.get_input_embeddings().register_forward_hook(after)


@functools.cache
def _mesh(group: Group, device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group.handle, device_type)


def _trim_heap() -> None:
    """Whole tensors leave holes between the shards, which glibc would keep: as much as the whole model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _padded(rows: Tensor, length: int) -> Tensor:
    padded = rows.new_zeros(length, *rows.shape[1:])
    padded[: len(rows)] = rows
    return padded
