"""Makes a Hugging Face folder of any run's checkpoint."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import yaml

from treadle.engines import ModelOptions, models
from treadle.engines.conversion import convert_checkpoint
from treadle.protocol import UserError, option
from treadle.trainer import storage
from treadle.trainer.checkpoints import Checkpoint
from treadle.trainer.config import DataOptions, RunConfig
from treadle.trainer.data import Conversations, read_tokenizer
from treadle.trainer.folder import holding, replacing
from treadle.trainer.shelf import STATE, Shelf

_RECEIPT = ".treadle_export.json"  # what an export wrote, so that the next one replaces nothing else
# The keys of an export that stand in for a run's, and so in its errors too.
_STAND_INS = {
    "model.path": "base",
    "model.lora_adapter": "base_adapter",
    "data.chat_template": "chat_template",
}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What is exported, and how."""

    checkpoint: str | Path = option(
        ...,
        "A checkpoint's folder or URL. That of a run, or of its checkpoints, means the newest.",
        path=True,
    )
    to: Path = option(..., "The folder to write: a new one, an empty one, or an earlier export.")
    dtype: Literal["float32", "bfloat16", "float16"] = option(
        "float32", "The precision of the weights; float32 keeps every digit."
    )
    lora: Literal["adapter", "merged"] | None = option(
        None, "What to write of a run with LoRA; null is that run's model.lora_export."
    )
    base: str | None = option(None, "Where the run's model.path is now.", path=True, min_length=1)
    base_adapter: str | None = option(
        None, "Where the run's model.lora_adapter is now.", path=True, min_length=1
    )
    chat_template: str | None = option(
        None, "A Jinja template, or its file, in place of the run's.", path=True, min_length=1
    )


async def export_checkpoint(options: ExportOptions) -> str:
    """Returns the checkpoint's path. If this is cancelled, or fails, `options.to` stays as it was."""
    over = threading.Event()

    def tick() -> None:
        if over.is_set():
            raise asyncio.CancelledError

    try:
        return await asyncio.to_thread(_export, options, tick)
    except UserError as error:
        key, _, rest = str(error).partition(": ")
        if key not in _STAND_INS:
            raise
        name = f"export.{_STAND_INS[key]}"
        given = getattr(options, _STAND_INS[key])
        raise UserError(f"{name}: {rest}" if given else f"{error}\nIf it has moved, set {name}.") from error
    finally:
        over.set()


def _export(options: ExportOptions, tick: Callable[[], None]) -> str:
    transformers.logging.disable_progress_bar()
    checkpoint = _find(str(options.checkpoint).rstrip("/"))
    saved, to = checkpoint.state["config"], options.to.resolve()
    role = "reward_model" if checkpoint.has("reward_model") else "actor"
    config = _run_config(saved, options, classifier=role == "reward_model")
    model = replace(config.model, dtype=checkpoint.state.get("dtype", config.model.dtype))
    classifier = config.classifies
    for key, source in (("model.path", model.path), ("model.lora_adapter", model.lora_adapter)):
        if source and Path(source).resolve() == to:
            raise UserError(f"export.to: {to} is the run's {key}. Name another folder.")
    tokenizer = read_tokenizer(config)
    sees = models.takes_images(models.load_config(model, classifier=classifier))
    processor = models.ImageProcessor(model) if sees and not classifier else None

    with _claimed(to), replacing(to) as draft:
        dtype = getattr(torch, options.dtype)
        convert_checkpoint(
            f"{checkpoint.path}/{role}", model, draft, dtype=dtype, classifier=classifier, tick=tick
        )
        if processor:
            processor.save(draft)
        tokenizer.save_pretrained(draft)
        if not classifier and not saved.get("rollout"):
            Conversations(config, tokenizer).declare_end(draft)
        (draft / _RECEIPT).write_text(json.dumps(_contents(draft), indent=1))
        tick()
        _check_replaceable(to)  # again, since minutes may have passed
    return checkpoint.path


def _find(place: str) -> Checkpoint:
    try:
        if storage.exists(f"{place}/{STATE}"):
            return Checkpoint.open(place)
        shelf = Shelf(place)
        if storage.exists(f"{place}/checkpoints"):
            shelf = Shelf(f"{place}/checkpoints")
        if storage.exists(f"{place}/run.lock") and storage.exists(f"{place}/config.yaml"):
            elsewhere = yaml.safe_load(storage.read(f"{place}/config.yaml"))["run"].get("checkpoints")
            shelf = Shelf(elsewhere) if elsewhere else shelf
        steps = shelf.steps()
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"export.checkpoint: cannot read {place}: {error}") from None
    if not steps:
        raise UserError(
            f"export.checkpoint: there is no checkpoint in {shelf.place}. Name a run's folder, or one such "
            "as checkpoints/step_000020."
        )
    return Checkpoint.open(shelf.path(steps[-1]))


def _run_config(saved: dict[str, Any], options: ExportOptions, *, classifier: bool) -> RunConfig:
    """What a run's config says of its model and its chats, with the export's keys in their places."""
    model = ModelOptions(**saved["model"] | {"lora_targets": tuple(saved["model"].get("lora_targets", ()))})
    if options.lora and not model.has_adapter:
        raise UserError("export.lora: this has no effect, as the run had no LoRA. Leave it out.")
    if options.lora == "adapter" and classifier:
        raise UserError("export.lora: an adapter has no place for a reward model's head. Leave it out.")
    if options.base_adapter and not model.lora_adapter:
        raise UserError("export.base_adapter: this has no effect, as the run began with none. Leave it out.")
    model = replace(
        model,
        path=options.base or model.path,
        lora_adapter=options.base_adapter or model.lora_adapter,
        lora_export=options.lora or model.lora_export,
    )
    data = DataOptions(**{key: saved["data"][key] for key in ("train", "chat_template_kwargs", "raw_text")})
    data = replace(data, chat_template=options.chat_template or saved["data"]["chat_template"])
    return (_ClassifierConfig if classifier else RunConfig)(model=model, data=data)


class _ClassifierConfig(RunConfig):
    classifies = True


@contextlib.contextmanager
def _claimed(to: Path) -> Iterator[None]:
    """Two exports to one place would write into the same draft."""
    if to == Path.cwd():
        raise UserError(f"export.to: {to} is the working folder, which cannot be replaced. Name one in it.")
    lock = to.parent / f".{to.name}.lock"
    try:
        _check_replaceable(to)
    except OSError as error:
        raise UserError(f"export.to: cannot write to {to}: {error.strerror}.") from None
    with holding(lock, "export.to", to, "another export is writing"):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _check_replaceable(to: Path) -> None:
    if to.exists() and not to.is_dir():
        raise UserError(f"export.to: {to} is a file. Name a folder.")
    try:
        written = json.loads((to / _RECEIPT).read_text())
    except (FileNotFoundError, ValueError):
        written = {}
    if others := [name for name, mark in _contents(to).items() if written.get(name) != mark]:
        raise UserError(
            f"export.to: {to} holds {others[0]}, which no export wrote as it is now. Name another folder, "
            "or remove this one."
        )


def _contents(folder: Path) -> dict[str, list[int]]:
    """The size and the time of each file."""
    files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*"))}
    return {
        name: [(status := file.lstat()).st_size, int(status.st_mtime)]
        for name, file in files.items()
        if name != _RECEIPT and (file.is_symlink() or not file.is_dir())
    }
