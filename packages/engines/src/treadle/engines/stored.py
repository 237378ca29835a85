"""Gives the tensors of a checkpoint, or of a model's own files, one at a time."""

import functools
import mmap
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.engines import models
from treadle.engines.reading import read_hollow
from treadle.protocol import UserError

_PREFIX = "weights.model."
_LEAST_MAPPED = 2**21  # bytes; each mapping holds a file descriptor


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
        self._places = {index.fqn: place for index, place in metadata.storage_data.items()}  # of some part

    def view(self, name: str) -> Tensor:
        """As `read`, but one that lies whole on a disk stays there. It may be unaligned, so only copy it."""
        place = self._places[_PREFIX + name]
        if "://" not in self._path and place.length >= max(4 * self.shapes[name].numel(), _LEAST_MAPPED):
            found = self._attempt(
                lambda: _map(Path(self._path, place.relative_path), place.offset, place.length)
            )
            if found is not None and found.shape == self.shapes[name]:
                return found
        return self.read(name)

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


def _map(file: Path, offset: int, length: int) -> Tensor | None:
    """The tensor that `torch.save` wrote there, if torch tells where its values lie."""
    from torch.distributed.checkpoint.utils import _create_file_view

    skipped = offset % mmap.ALLOCATIONGRANULARITY
    with file.open("rb") as stream:
        pages = mmap.mmap(stream.fileno(), skipped + length, access=mmap.ACCESS_COPY, offset=offset - skipped)
        part: Any = _create_file_view(stream, offset, length)
        hollow = torch.load(part, map_location="meta", weights_only=True)
    start = getattr(hollow.untyped_storage(), "_checkpoint_offset", None)
    if (
        start is None
        or hollow.dtype != torch.float32
        or not hollow.is_contiguous()
        or hollow.storage_offset()
    ):
        return None
    return torch.frombuffer(pages, dtype=hollow.dtype, count=hollow.numel(), offset=skipped + start).view(
        hollow.shape
    )


class BaseWeights:
    """Those of a model's tensors that are `wanted`. They wait in `folder`, a file each."""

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
        files: dict[Tensor, Path] = {}

        def park(tensor: Tensor) -> Path:
            if tensor not in files:
                files[tensor] = folder / str(len(files))
                safetensors.torch.save_file({"": tensor.detach().contiguous()}, files[tensor])
            return files[tensor]

        def see(name: str, parameter: Tensor) -> None:
            tick()
            if name in wanted:
                park(parameter)

        state = read_hollow(options, dtype, see, classifier=classifier).state_dict(keep_vars=True)
        self._files = {name: park(state[name]) for name in wanted}  # only buffers are not parked yet

    def take(self, name: str) -> Tensor:
        """Each is given once."""
        file = self._files.pop(name)
        tensor = safetensors.torch.load_file(file)[""]
        if file not in self._files.values():
            file.unlink()
        return tensor
