"""LoRA through peft, on a frozen base that all models of a process share."""

from __future__ import annotations

import copy
import importlib.util
import types
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from treadle.engines.models.blocks import blocks_of
from treadle.engines.models.routing import is_router
from treadle.kernels import linear
from treadle.protocol import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from treadle.engines.models.loading import ModelOptions

# Settings under which an adapter is more than `scale * B @ A` beside the model's own weights.
_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "target_parameters", "trainable_token_indices", "lora_bias"),
    "layer_replication",
)
_BASES: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def on_shared_base(key: Hashable, read: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Modules of its own around frozen parameters, which are read once for all who have the same `key`."""
    if (base := _BASES.get(key)) is None:
        base = _BASES[key] = read().requires_grad_(False)
    quantized = [module for module in base.modules() if hasattr(module, "quant_state")]
    model = copy.deepcopy(base, {id(kept): kept for kept in (*base.parameters(), *quantized)})
    model.treadle_base = (base,)  # keeps it for the next one, and is no submodule
    return model


def quantizable(model: PreTrainedModel) -> list[str]:
    """The names of the blocks' plain linear layers."""
    inside = {module for block in blocks_of(model) for module in block.modules()}
    return [name for name, layer in model.named_modules() if type(layer) is nn.Linear and layer in inside]


def quantize(model: PreTrainedModel, device: torch.device) -> None:
    """Moves the linear layers of the blocks to `device` in 4 bits, one at a time."""
    import bitsandbytes as bnb  # an extra

    if not (names := quantizable(model)):
        raise UserError(f"model.quantize: the blocks of {type(model).__name__} have no plain linear layers.")
    for name in names:
        layer = model.get_submodule(name)
        with torch.device("meta"):
            small = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, layer.weight.dtype)
        small.weight = bnb.nn.Params4bit(layer.weight.data, quant_type="nf4", module=small).to(device)
        small.bias = layer.bias
        small.support_avx512bf16_for_cpu = False  # or else inference repacks it in a form that cannot train
        model.set_submodule(name, small.eval())


class Adapter:
    """Puts an adapter into `model` and freezes the rest. It computes in the model's precision.

    Attributes:
        start: its starting values in float32, by parameter name.
        on_tied_head: whether merging it would untie the output layer from the embeddings.
    """

    def __init__(self, model: PreTrainedModel, options: ModelOptions) -> None:
        for package in ("peft", "bitsandbytes") if options.quantize else ("peft",):
            if not importlib.util.find_spec(package):
                raise UserError(f"LoRA needs {package}. Install treadle with its extra, treadle[lora].")
        import peft  # slow to import

        self._model = model
        key = "model.lora_adapter" if options.lora_adapter else "model.lora_targets"
        dtype, head = model.dtype, model.get_output_embeddings()
        tied = head is not None and head.weight is model.get_input_embeddings().weight
        try:
            self._config = _read_config(options) if options.lora_adapter else _new_config(model, options)
            saved = peft.load_peft_weights(options.lora_adapter, "cpu") if options.lora_adapter else None
            with torch.random.fork_rng(devices=[]):  # every rank and role starts from the same values
                torch.default_generator.manual_seed(0)
                peft.inject_adapter_in_model(self._config, model)
        except Exception as error:  # files and settings fail with exception classes of every library
            raise UserError(f"{key}: {error}") from error
        model.eval()
        self._layers = {n: m for n, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
        for name, layer in self._layers.items():
            if not isinstance(layer, peft.tuners.lora.Linear) or layer.lora_variant:
                raise UserError(
                    f"{key}: only plain LoRA on linear layers is supported, and {name} has other."
                )
            layer.forward = types.MethodType(_adapted, layer)
        self.on_tied_head = tied and model.get_output_embeddings() is not head
        own = self.parameters()
        self.start = {name: p.detach().float() for name, p in own.items()}
        if saved is not None:
            self.start = _matched(saved, own)
        for name, parameter in own.items():
            parameter.data = self.start[name].to(parameter.device, dtype)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._model.named_parameters() if ".lora_" in name}

    def merged(self, name: str, exact: Callable[[str], Tensor]) -> Tensor:
        """A tensor of the plain model, by its name there. `exact` gives a whole one of ours."""
        path, _, leaf = name.rpartition(".")
        layer = self._layers.get(path)
        own = self._model.get_submodule(path) if layer is None else layer.base_layer
        if leaf == "weight" and hasattr(own, "quant_state"):
            import bitsandbytes as bnb

            tensor = bnb.functional.dequantize_4bit(own.weight.data, own.weight.quant_state)
        else:
            tensor = exact(name if layer is None else f"{path}.base_layer.{leaf}")
        if layer is None or leaf != "weight":
            return tensor
        a, b = (exact(f"{path}.lora_{part}.default.weight").float() for part in "AB")
        transposed = not isinstance(own, nn.Linear)  # GPT-2 stores a weight as [in, out]
        factors = (a.T, b.T) if transposed else (b, a)
        return torch.addmm(tensor.float(), *factors, alpha=layer.scaling["default"])

    def write(self, tensors: dict[str, Tensor], base: str, path: Path) -> None:
        """Writes the values of `parameters` in peft's format."""
        config = copy.deepcopy(self._config)
        config.base_model_name_or_path, config.inference_mode = base, True
        config.save_pretrained(path)
        named = {_saved_name(name): tensor.cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(named, path / "adapter_model.safetensors", {"format": "pt"})


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """peft's `forward` for one plain adapter, with one pass over the output where that makes two.

    The base's product comes last, so that recomputing what the adapter saves stops short of it.
    """
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    low = linear(x.to(down.dtype), down) * layer.scaling["default"]  # a router may compute in float32
    return linear(low, up).to(x.dtype).add_(layer.base_layer(x))


def _new_config(model: PreTrainedModel, options: ModelOptions) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    inside = {module for block in blocks_of(model) for module in block.modules()}
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    names = [name for name, layer in layers.items() if layer in inside and not is_router(layer)]
    if targets := options.lora_targets:
        names += [name for name, layer in layers.items() if layer is model.get_output_embeddings()]
        found = [[name for name in names if f".{name}".endswith(f".{target}")] for target in targets]
        if [] in found:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise ValueError(f"the model has no linear layer {targets[found.index([])]!r}. It has {known}.")
        names = [name for some in found for name in some]
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or options.lora_rank,
        target_modules=names,
        fan_in_fan_out=any(isinstance(layers[name], Conv1D) for name in names),
    )


def _read_config(options: ModelOptions) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(options.lora_adapter)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"{options.lora_adapter} is no LoRA adapter.")
    odd = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    odd += ["bias"] * (config.bias != "none")
    odd += ["init_lora_weights"] * (config.init_lora_weights not in (True, False, "gaussian"))
    if odd:
        raise ValueError(f"only plain LoRA is supported, and {options.lora_adapter} sets {odd[0]}.")
    config.inference_mode, config.lora_dropout = False, 0.0
    return config


def _matched(saved: dict[str, Tensor], own: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    # Beside an adapter on the output layer, peft saves that layer's frozen weight.
    shapes = {name: tensor.shape for name, tensor in saved.items() if ".base_layer." not in name}
    if odd := shapes.items() ^ {_saved_name(name): p.shape for name, p in own.items()}.items():
        raise UserError(f"model.lora_adapter: it is not for this model, as {min(odd)[0]} does not fit.")
    return {name: saved[_saved_name(name)].to(torch.float32, copy=True) for name in own}


def _saved_name(name: str) -> str:
    return "base_model.model." + name.replace(".default.", ".")
