"""What can be checked before megatron-core is imported, and what must be done before."""

import importlib
import importlib.metadata
import sys
from typing import Any

import torch

from treadle.engines import models
from treadle.engines.backend import Backend
from treadle.engines.megatron.keys import refused_key
from treadle.engines.network import HeadKind
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.ranks import Ranks
from treadle.protocol import UserError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe")


def check_model(model: models.ModelOptions, options: EngineOptions, section: str = "") -> None:
    """Raises unless Megatron can run the model in this layout. `section` goes before the keys' names."""
    if reason := _objection(model, options):
        raise UserError(f"{section}{reason}")


def open_backend(
    model: models.ModelOptions, options: EngineOptions, device: torch.device, head: HeadKind, ranks: Ranks
) -> Backend:
    check_model(model, options)
    if device.type == "npu":
        _adapt_to_ascend()
    importlib.import_module("megatron.core")
    try:
        torch.cuda.current_device()  # where Megatron puts every tensor
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            "backend: Megatron needs a GPU or an NPU, and this process has none. Use fsdp."
        ) from error

    from treadle.engines.megatron.backend import MegatronBackend

    return MegatronBackend(model, options, device, head, ranks)


def _adapt_to_ascend() -> None:
    """Importing MegatronAdaptor, the base layer of MindSpeed, turns Megatron's CUDA calls into the NPU's.

    It comes before Megatron, which decorates its functions with what the adaptor replaces.
    """
    # It puts each --option of the process, such as a Ray worker's, into every TransformerConfig.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        importlib.import_module("megatron_adaptor")
    except Exception as error:  # a patch for another version of Megatron fails in any way
        raise UserError(
            "backend: on an NPU, Megatron needs MindSpeed's MegatronAdaptor, from its branch for "
            f"megatron-core {importlib.metadata.version('megatron-core')}. It does not import: {error!r}"
        ) from error
    finally:
        sys.argv = arguments


def _objection(model: models.ModelOptions, options: EngineOptions) -> str | None:
    config = models.load_config(model)
    if config.model_type not in FAMILIES:
        return f"backend: {model.path} is {config.model_type}; Megatron runs {', '.join(FAMILIES)}. Use fsdp."
    text = config.get_text_config()
    if feature := _unknown_feature(text):
        return f"backend: {model.path} has {feature}, which the Megatron back end lacks. Use fsdp."
    if model.compile:
        return "backend: model.compile has no effect on Megatron. Leave it out."
    if misfit := _misfit(text, options):
        return misfit
    deep = len(config.vision_config.deepstack_visual_indexes) if models.takes_images(config) else 0
    if options.layers_by_stage(text.num_hidden_layers)[0] < deep:
        return f"stage_layers: images reach the first {deep} layers, so the first stage needs as many."
    try:
        importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        return "backend: megatron-core is not installed. On Python 3.12 or later, install treadle[megatron]."
    return refused_key(text, options)


def _unknown_feature(text: Any) -> str | None:
    slides = getattr(text, "sliding_window", None) and "sliding_attention" in getattr(
        text, "layer_types", ["sliding_attention"]
    )
    features = {
        "a sliding window": slides,
        "biases in every projection": getattr(text, "attention_bias", False)
        or getattr(text, "mlp_bias", False),
        f"the activation {text.hidden_act}": text.hidden_act != "silu",
        "dense layers among its experts": getattr(text, "mlp_only_layers", None)
        or getattr(text, "decoder_sparse_step", 1) != 1,
    }
    return next((name for name, present in features.items() if present), None)


def _misfit(text: Any, options: EngineOptions) -> str | None:
    tensor, experts = options.tensor_parallel, getattr(text, "num_experts", 0)
    divisions = [
        ("tensor_parallel", text.num_attention_heads, "heads"),
        ("tensor_parallel", text.num_key_value_heads, "key heads"),
        ("context_parallel", text.num_attention_heads // tensor, "heads on each rank of tensor_parallel"),
    ]
    if experts:
        divisions.append(("expert_parallel", experts, "experts"))
        divisions.append(("expert_tensor_parallel", text.moe_intermediate_size, "features in an expert"))
    else:
        divisions.append(("tensor_parallel", text.intermediate_size, "feed-forward features"))
        for key in ("expert_parallel", "expert_tensor_parallel", "router_aux_coef"):
            if getattr(options, key, None) not in (None, getattr(TrainOptions, key)):
                return f"{key}: the model has no experts. Leave it out."
    for key, count, what in divisions:
        if count % (size := getattr(options, key)):
            return f"{key}: {size} does not divide the model's {count} {what}."
    layers, stages = text.num_hidden_layers, options.pipeline_parallel
    if options.stage_layers and sum(options.stage_layers) != layers:
        return f"stage_layers: they add up to {sum(options.stage_layers)}, and the model has {layers} layers."
    if not options.stage_layers and layers % stages:
        return f"pipeline_parallel: {stages} does not divide the model's {layers} layers. Set stage_layers."
    return None
