"""Lets torch's distributed checkpoint write and read parts of a tensor that no rank has whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Boxes(Tensor):
    """It has the whole tensor's shape, and no data but the views that are added to it."""

    _views: dict[torch.Size, Tensor]  # by their first corner

    @staticmethod
    def __new__(cls: Any, shape: torch.Size, like: Tensor) -> Any:
        boxes = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        boxes._views = {}
        return boxes

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{function} needs the whole tensor")

    def hold(self, where: tuple[slice, ...], view: Tensor) -> None:
        corner = [part.start for part in where] + [0] * (view.dim() - len(where))
        self._views[torch.Size(corner)] = view

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(corner, view.shape) for corner, view in self._views.items()]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self._views[index.offset]
