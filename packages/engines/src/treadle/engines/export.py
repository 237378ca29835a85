"""Writes a model as a folder for `from_pretrained`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors
from torch import Tensor

from treadle.engines.flushing import flushing
from treadle.engines.models import blocks_of, experts_as_published

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FILE_BYTES = 2**30  # a file ends with the first block that takes it past this


def distinct_state(model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors that a folder holds. One that has several names, as a tied one does, keeps the first."""
    state = model.state_dict(keep_vars=True)
    first = {tensor: name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first[tensor] == name}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors reports a full disk with an exception of its own."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def write_whole(model: PreTrainedModel, masters: Mapping[Tensor, Tensor], path: Path) -> None:
    """`masters` replace the parameters that they are listed under."""
    rounded = {parameter: parameter.data for parameter in masters}
    try:
        for parameter, master in masters.items():
            parameter.data = master
        with _saving(model, path):
            _save(model, model.state_dict(), path)
    finally:
        for parameter, data in rounded.items():
            parameter.data = data


def write_in_parts(model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]], path: Path) -> None:
    """Holds one file's tensors at a time. transformers turns each part into the family's own format."""
    files: dict[Path, list[str]] = {}
    size = 0
    with _saving(model, path):
        for part in _parts(model, tensors):
            size += sum(tensor.nbytes for tensor in part.values())
            _save(model, part, path, max_shard_size=2**60)
            part.clear()
            file = (path / "model.safetensors").rename(path / f"part-{len(files)}")
            with safetensors.safe_open(file, "pt") as opened:
                files[file] = opened.keys()
        if len(files) == 1:
            file.rename(path / "model.safetensors")
            return
        index: dict[str, str] = {}
        for number, (file, names) in enumerate(files.items(), 1):  # only now, as each save removes such files
            file = file.rename(path / f"model-{number:05}-of-{len(files):05}.safetensors")
            index |= dict.fromkeys(names, file.name)
        text = json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2)
        (path / "model.safetensors.index.json").write_text(text)


def _save(model: PreTrainedModel, state: dict[str, Tensor], path: Path, **options: int) -> None:
    # transformers tells the two forms apart by their shapes, so a square one has to stay as it is.
    turned = {n: t for n, t in experts_as_published(model, state).items() if t.shape != state[n].shape}
    model.save_pretrained(path, state_dict=state | turned, save_original_format=not turned, **options)


def _parts(model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A block is never divided, since a family's files may join several of its tensors into one."""
    names = {module: name for name, module in model.named_modules()}
    starts = {f"{names[block]}.{next(iter(block.state_dict()), '')}" for block in blocks_of(model)}
    part: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in starts and sum(held.nbytes for held in part.values()) > _FILE_BYTES:
            yield part
            part = {}
        part[name] = tensor.cpu()
    yield part


@contextlib.contextmanager
def _saving(model: PreTrainedModel, path: Path) -> Iterator[None]:
    generation = getattr(model, "generation_config", None)  # a classifier has none
    try:
        # Some versions of transformers refuse to save a generation config that they load.
        model.generation_config = generation and type(generation)()
        path.mkdir(parents=True, exist_ok=True)
        with writing(path), flushing(path.iterdir):
            yield
        if generation:
            generation.to_json_file(path / "generation_config.json")
    finally:
        model.generation_config = generation
