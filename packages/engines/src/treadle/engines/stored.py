"""Gives the tensors of a checkpoint, or of a model's own files, one at a time."""

import functools
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.sharding import one_tensor_at_a_time
from treadle.protocol import UserError

_PREFIX = "weights.model."


class SavedWeights:
    """The trained weights that `Engine.save` wrote, each put together from the parts of any ranks.

    Attributes:
        shapes: by name in transformers' model.
    """

    def __init__(self, path: str) -> None:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader  # slow to import

        self._path = path
        self._reader: Any = self._attempt(lambda: FsspecReader(path))
        metadata = self._attempt(self._reader.read_metadata)
        self._reader.read_metadata = lambda *_, **__: metadata  # or else each tensor reads it again
        self.shapes: dict[str, torch.Size] = {
            key.removeprefix(_PREFIX): entry.size
            for key, entry in metadata.state_dict_metadata.items()
            if key.startswith(_PREFIX)
        }

    def read(self, name: str) -> Tensor:
        import torch.distributed.checkpoint as dcp

        tensor = torch.empty(self.shapes[name], dtype=torch.float32)
        state = {_PREFIX + name: tensor}
        self._attempt(functools.partial(dcp.load, state, storage_reader=self._reader, no_dist=True))
        return tensor

    def _attempt(self, action: Callable[[], Any]) -> Any:
        from torch.distributed.checkpoint import CheckpointException

        try:
            return action()
        except (CheckpointException, Exception) as error:  # pickle and the stores raise every kind
            cause = (
                next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            )
            raise UserError(
                f"{self._path} is damaged or out of reach: {type(cause).__name__}: {cause}"
            ) from cause


class BaseWeights:
    """Those of a model's tensors that are `wanted`. They wait in `folder`, a file each.

    transformers converts a family's files only as a whole, and in an order of its own.
    """

    def __init__(
        self,
        options: models.ModelOptions,
        dtype: torch.dtype,
        wanted: Collection[str],
        folder: Path,
        tick: Callable[[], None],
        *,
        classifier: bool,
    ) -> None:
        parents: dict[nn.Module, tuple[nn.Module, str]] = {}
        files: dict[Tensor, Path] = {}
        thread = threading.current_thread()

        def prefix(module: nn.Module) -> str:
            return f"{prefix(parents[module][0])}{parents[module][1]}." if module in parents else ""

        def in_block(module: nn.Module) -> bool:
            return isinstance(module, nn.ModuleList) or (module in parents and in_block(parents[module][0]))

        def park(tensor: Tensor) -> Path:
            if tensor not in files:
                files[tensor] = folder / str(len(files))
                safetensors.torch.save_file({"": tensor.detach().contiguous()}, files[tensor])
            return files[tensor]

        def on_module(parent: nn.Module, name: str, module: nn.Module) -> None:
            parents[module] = parent, name

        def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            loaded = getattr(module, name, None) is not None and not parameter.is_meta
            # transformers goes on to compare the embeddings, and to fill a new head.
            if threading.current_thread() is thread and loaded and in_block(module):
                tick()
                if prefix(module) + name in wanted:
                    park(parameter)
                parameter.data = parameter.new_zeros(()).expand(parameter.shape)

        hooks = nn.modules.module
        with (
            hooks.register_module_module_registration_hook(on_module),
            hooks.register_module_parameter_registration_hook(on_parameter),
            one_tensor_at_a_time(),
        ):
            state = models.read_model(options, dtype, classifier=classifier).state_dict(keep_vars=True)
        self._files = {name: park(state[name]) for name in wanted}
        for tensor in state.values():  # the model is freed only when its cycles are collected
            tensor.data = tensor.new_empty(0)

    def take(self, name: str) -> Tensor:
        """Each is given once."""
        file = self._files.pop(name)
        tensor = safetensors.torch.load_file(file)[""]
        if file not in self._files.values():
            file.unlink()
        return tensor
