"""Turns what `Engine.save` wrote into what `Engine.export` writes, on the CPU and with no engine."""

from __future__ import annotations

import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from treadle.engines import export, models
from treadle.engines.stored import BaseWeights, SavedWeights
from treadle.protocol import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def convert_checkpoint(
    checkpoint: str,
    options: models.ModelOptions,
    path: Path,
    *,
    dtype: torch.dtype = torch.float32,
    classifier: bool = False,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Writes a folder for `from_pretrained`, and holds one of its files at a time.

    Args:
        checkpoint: a folder or an fsspec URL, from any back end and layout.
        options: those that the engine had. What did not train comes from the model that they name.
        classifier: whether the engine had a score head. Its adapter, if any, is merged.
        tick: called between tensors. It may raise, to end the work.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    options = models.with_score_head(options) if classifier else options
    saved, model = SavedWeights(checkpoint), models.empty_model(options, classifier=classifier)
    adapter = models.Adapter(model, options) if options.has_adapter else None
    _check_fit(saved.shapes, model, options, checkpoint)
    path.mkdir(parents=True, exist_ok=True)
    with export.writing(path):
        if adapter and options.lora_export == "adapter" and not classifier:
            adapter.write({name: saved.read(name).to(dtype) for name in saved.shapes}, options.path, path)
            return
        # A file with an output layer of its own trains it apart, whatever the config says.
        tied = model.state_dict().keys() - export.distinct_state(model).keys()
        untied = adapter.on_tied_head if adapter else bool(saved.shapes.keys() & tied)
        plain = models.empty_model(options, untied=untied, classifier=classifier)
        if not classifier:
            plain.generation_config = models.generation_config(options)
        names = list(export.distinct_state(plain))
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            frozen = {name for name in names if name not in saved.shapes}
            # An engine holds what is frozen in the precision of compute.
            held = torch.bfloat16 if options.dtype == "bfloat16" else torch.float32
            base = (
                BaseWeights(options, held, frozen, Path(scratch), tick, classifier=classifier)
                if frozen
                else None
            )
            small = {f"{name}.weight" for name in models.quantizable(plain)} if options.quantize else set()

            def exact(name: str) -> Tensor:
                if name in saved.shapes:
                    return saved.read(name) if adapter or dtype != torch.float32 else saved.view(name)
                assert base
                name = name.replace(".base_layer.", ".")
                return _through_4_bits(base.take(name)) if name in small else base.take(name)

            def tensors() -> Iterator[tuple[str, Tensor]]:
                for name in names:
                    tick()
                    tensor = adapter.merged(name, exact) if adapter else exact(name)
                    yield name, tensor.to(_dtype_of(name, tensor, plain, dtype))

            export.write_in_parts(plain.to(dtype), tensors(), path)


def _check_fit(
    shapes: Mapping[str, torch.Size], model: PreTrainedModel, options: models.ModelOptions, checkpoint: str
) -> None:
    for module in models.tower_of(model) if options.freeze_vision else ():
        module.requires_grad_(False)
    known = dict(model.named_parameters(remove_duplicate=False))
    odd = [name for name, shape in shapes.items() if name not in known or known[name].shape != shape]
    odd += [name for name, p in model.named_parameters() if p.requires_grad and name not in shapes]
    if odd:
        raise UserError(
            f"model.path: {checkpoint} was not trained from {options.path}: {odd[0]} does not fit."
        )


def _through_4_bits(weight: Tensor) -> Tensor:
    """The adapter was trained beside these values, not the file's."""
    import bitsandbytes as bnb  # an extra

    small = bnb.nn.Params4bit(weight, requires_grad=False, quant_type="nf4").to("cpu")
    return bnb.functional.dequantize_4bit(small.data, small.quant_state)


def _dtype_of(name: str, tensor: Tensor, model: PreTrainedModel, asked: torch.dtype) -> torch.dtype:
    """Some families need a few tensors, such as a router's bias, in float32."""
    if not tensor.is_floating_point():
        return tensor.dtype
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return torch.float32 if any(re.search(pattern, name) for pattern in strict) else asked
