"""Reads a model, its config and its tokenizer from a folder or the hub."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import safetensors
import torch
import transformers
from torch import Tensor

from treadle.engines.models.attention import keep_soft_cap, packs, plug_in_attention
from treadle.engines.models.classifying import head_of, scores_last_token, start_head
from treadle.engines.models.device import compute_dtype
from treadle.engines.models.fusion import fuse_layers, fuse_rotations
from treadle.engines.models.lora import Adapter, on_shared_base, quantize
from treadle.engines.models.probing import is_causal
from treadle.engines.models.routing import take_over_routers
from treadle.engines.models.vision import plug_in_images, takes_images, tower_of
from treadle.protocol import UserError, option

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# By `classifier`: transformers' class, its table of the families that have one, and our name for it.
_KINDS = {
    False: ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING", "causal language model"),
    True: ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "classifier"),
}
# The text models in use that have passed the probes for packing.
_PACKING: weakref.WeakValueDictionary[tuple[object, ...], PreTrainedModel] = weakref.WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model to start from."""

    path: str = option(..., "A hub id or a folder.", path=True, min_length=1)
    dtype: Literal["auto", "bfloat16", "float32"] = option(
        "auto", "The precision of compute; auto is bfloat16 where the hardware is fast at it."
    )
    compile: bool | None = option(None, "Run the blocks through torch.compile; null does on CUDA.")
    overrides: dict[str, Any] = option(dict, "Values that replace those in the model's config.json.")
    trust_remote_code: bool = option(False, "Allow Python code that comes with the model to run.")
    lora_rank: int | None = option(None, "Train a new LoRA adapter of this rank, and freeze the rest.", ge=1)
    lora_alpha: int | None = option(None, "Scales the adapter by alpha / rank; null is the rank.", ge=1)
    lora_targets: tuple[str, ...] = option(
        (), "The linear layers to adapt, such as q_proj or lm_head; by default all in the blocks."
    )
    lora_adapter: str | None = option(
        None, "A peft adapter to go on training, in place of a new one.", path=True, min_length=1
    )
    lora_export: Literal["adapter", "merged"] = option("adapter", "What the trained model's folder holds.")
    quantize: Literal["nf4"] | None = option(None, "Hold the base's linear layers in 4 bits (QLoRA).")
    freeze_vision: bool = option(False, "Do not train the vision tower and its projection.")
    image_options: dict[str, Any] = option(dict, "Settings of the model's image processor, such as size.")

    def __post_init__(self) -> None:
        unused = {}
        if self.lora_adapter:
            unused = dict.fromkeys(["lora_rank", "lora_alpha", "lora_targets"], "with model.lora_adapter")
        elif not self.lora_rank:
            names = ["lora_alpha", "lora_targets", "lora_export", "quantize"]
            unused = dict.fromkeys(names, "without model.lora_rank or model.lora_adapter")
        if self.has_adapter:
            unused["freeze_vision"] = "with LoRA, which leaves the tower frozen"
        for name, reason in unused.items():
            if getattr(self, name) != getattr(ModelOptions, name):
                raise UserError(f"model.{name}: this has no effect {reason}. Leave it out.")

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter)


def load_config(options: ModelOptions, *, classifier: bool = False) -> PreTrainedConfig:
    if Path(options.path, "adapter_config.json").exists() and not Path(options.path, "config.json").exists():
        raise UserError(
            f"model.path: {options.path} is an adapter. Put it in model.lora_adapter, and its base here."
        )
    with _reading(options):
        config = transformers.AutoConfig.from_pretrained(
            options.path, trust_remote_code=options.trust_remote_code
        )
    auto, known, kind = _KINDS[classifier]
    usual = auto in getattr(config, "auto_map", {}) or type(config) in getattr(transformers, known)
    if not usual and (classifier or not takes_images(config)):
        raise UserError(f"model.path: {options.path} is a {config.model_type} model, not a {kind}.")
    if config.model_type == "rwkv":  # to suit float16 it would halve weights in place, which we then export
        config.rescale_every = 0
    _override(config, options.overrides, "model.overrides")
    return config


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    """It has the adapter's chat template, if that was saved with one."""
    with _reading(options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            options.path, trust_remote_code=options.trust_remote_code
        )
    # Without its files, transformers makes up a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UserError(f"model.path: {options.path} has no tokenizer files.")
    if options.lora_adapter and (template := Path(options.lora_adapter, "chat_template.jinja")).exists():
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    return tokenizer


def generation_config(options: ModelOptions) -> transformers.GenerationConfig:
    """The adapter's, if it has learnt to stop elsewhere, or else the one that `from_pretrained` finds."""
    read = transformers.GenerationConfig.from_pretrained
    if options.lora_adapter and Path(options.lora_adapter, "generation_config.json").exists():
        return read(options.lora_adapter)
    try:
        return read(options.path)
    except OSError:  # not every model has one
        return read(options.path, config_file_name="config.json", _from_model_config=True)


def with_score_head(options: ModelOptions) -> ModelOptions:
    """The options of a classifier that is to train. It reads no weights, and refuses a family that has none.

    A model that is no classifier yet gets a head of one label, and the id that its tokenizer pads with.
    """
    config = load_config(options, classifier=True)
    has_head = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    if has_head and "num_labels" not in options.overrides:
        return options
    overrides: dict[str, Any] = {"num_labels": 1, "problem_type": None} | options.overrides
    if not has_head and hasattr(text := config.get_text_config(), "pad_token_id"):
        tokenizer = load_tokenizer(options)
        pad = {"pad_token_id": tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id}
        if text is config:
            overrides = pad | overrides
        else:
            overrides["text_config"] = pad | overrides.get("text_config", {})
    return replace(options, overrides=overrides)


def read_model(options: ModelOptions, dtype: torch.dtype, *, classifier: bool = False) -> PreTrainedModel:
    """The model as transformers gives it: on the CPU, and in eval mode, so without dropout.

    A classifier whose `num_labels` is overridden gets a new head, unless the files have one that fits.
    """
    config = load_config(options, classifier=classifier)
    with _reading(options):
        model, report = _auto_class(config, classifier).from_pretrained(
            options.path,
            config=config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below
        )
    absent, misshapen = set(report["missing_keys"]), {name for name, *_ in report["mismatched_keys"]}
    new: set[str] = set()
    if classifier and "num_labels" in options.overrides:
        start_head(model, new := head_of(model).keys() & (absent | misshapen))
    if missing := sorted(absent - new):
        raise UserError(
            f"model.path: {options.path} lacks {len(missing)} of its weights, such as {missing[0]}."
        )
    if misfits := sorted(misshapen - new):
        raise UserError(
            f"model.path: in {options.path}, {misfits[0]} has another shape than the config says."
        )
    for module in tower_of(model) if options.freeze_vision else ():
        module.requires_grad_(False)
    if options.lora_adapter and not classifier:
        model.generation_config = generation_config(options)
    return model


def empty_model(options: ModelOptions, *, untied: bool = False, classifier: bool = False) -> PreTrainedModel:
    """The plain model on the meta device, in float32. With `untied`, its output layer has its own weight."""
    config = load_config(options, classifier=classifier)
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with _reading(options), torch.device("meta"):
        return _auto_class(config, classifier).from_config(
            config, dtype=torch.float32, trust_remote_code=options.trust_remote_code
        )


def read_placed(options: ModelOptions, device: torch.device, *, classifier: bool = False) -> PreTrainedModel:
    """The whole model on `device`. Language models that are to get an adapter share their parameters."""
    dtype = compute_dtype(options.dtype, device)

    def read() -> PreTrainedModel:
        model = read_model(options, dtype, classifier=classifier)
        if options.quantize:
            quantize(model, device)
        return place(model, device)

    key = (options.path, repr(options.overrides), options.quantize, dtype, device)
    return on_shared_base(key, read) if options.has_adapter and not classifier else read()


def load_model(
    options: ModelOptions,
    device: torch.device,
    before_probes: Callable[[PreTrainedModel], None] | None = None,
) -> PreTrainedModel:
    """The model on `device`, with the kernels that it can take. An engine's copy may have shown which."""
    model = read_placed(options, device)
    if options.has_adapter:
        Adapter(model, options)
    if before_probes:
        before_probes(model)
    adapt(model, options, like=_PACKING.get(_identity(model, options)))
    return model


def place(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    model.to(device)
    if device.type == "cpu":  # unmaps the file, which would stay in memory, and which the user may overwrite
        for parameter in model.parameters():
            storage = parameter.untyped_storage()
            if not storage.resizable() or storage.nbytes() != parameter.nbytes:  # else it is a copy already
                parameter.data = parameter.data.clone()
    return model


def adapt(
    model: PreTrainedModel,
    options: ModelOptions,
    *,
    classifier: bool = False,
    like: PreTrainedModel | None = None,
) -> None:
    """Gives `model` those of treadle's kernels that it can take. `like` is a copy that has been probed."""
    if not classifier and not like and not is_causal(model):
        raise UserError(f"model.path: the tokens of {options.path} see later ones, so it is no causal model.")
    keep_soft_cap(model)
    if not classifier or scores_last_token(model):
        take_over_routers(model)
        if like:
            model.set_attn_implementation(like.config._attn_implementation)
        else:
            plug_in_attention(model)
    if takes_images(model.config):
        plug_in_images(model)
    elif packs(model):
        _PACKING.setdefault(_identity(model, options), model)
    fuse_layers(model)
    if packs(model) and model.device.type == "cpu" and not options.compile:  # the compiler fuses them itself
        fuse_rotations(model)


def stored_weights(path: str) -> int:
    """How many the model's files on this machine hold, by their headers."""
    count = 0
    with contextlib.suppress(OSError, safetensors.SafetensorError):  # loading says what is wrong
        config = transformers.utils.cached_file(path, "config.json", local_files_only=True)
        for file in Path(config).parent.glob("model*.safetensors") if config else ():
            with safetensors.safe_open(file, "np") as opened:
                count += sum(math.prod(opened.get_slice(name).get_shape()) for name in opened.offset_keys())
    return count


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens, prompt and response together, that the model is made for."""
    config = config.get_text_config()
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    length = next((value for name in names if (value := getattr(config, name, None) or 0) > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length


def stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every end-of-sequence id that the generation config, the config or the tokenizer declares."""
    ids: set[int] = set()
    for source in (getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer):
        declared = getattr(source, "eos_token_id", None)
        ids.update([declared] if isinstance(declared, int) else declared or ())
    return frozenset(ids)


def _identity(model: PreTrainedModel, options: ModelOptions) -> tuple[object, ...]:
    return type(model), repr(options), model.config.to_json_string(use_diff=False), model.dtype, model.device


def _auto_class(config: PreTrainedConfig, classifier: bool) -> Any:
    sees = takes_images(config) and not classifier
    return getattr(transformers, "AutoModelForImageTextToText" if sees else _KINDS[classifier][0])


def _override(config: PreTrainedConfig, values: dict[str, Any], key: str) -> None:
    for name, value in values.items():
        if not hasattr(config, name):
            raise UserError(f"{key}.{name}: the model's config has no such setting.")
        old = getattr(config, name)
        if name.startswith("rope_") and isinstance(value, dict) and "type" in value:  # as in model cards
            value = {"rope_type": value["type"], **value}
        if isinstance(value, dict) and isinstance(old, transformers.PreTrainedConfig):
            _override(old, value, f"{key}.{name}")
            continue
        try:
            setattr(config, name, old | value if isinstance(old, dict) and isinstance(value, dict) else value)
        except Exception as error:  # configs check their fields with exception classes of their own
            raise UserError(f"{key}.{name}: {error}") from error


@contextlib.contextmanager
def _reading(options: ModelOptions) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # files and config values fail with exception classes of every library
        if "trust_remote_code" in str(error):
            raise UserError(
                f"model.path: {options.path} needs its own Python code. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from error
        with_overrides = " with model.overrides" if options.overrides else ""
        raise UserError(
            f"model.path: cannot load {options.path}{with_overrides}: {type(error).__name__}: {error}"
        ) from error


def experts_as_published(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `tensors` that Qwen3-VL-MoE's files, and so the servers, hold transposed.

    transformers turns them as it loads, and does not turn them back.
    """
    if model.config.model_type != "qwen3_vl_moe":
        return {}
    ends = ("experts.gate_up_proj", "experts.down_proj")
    return {name: tensor.mT.contiguous() for name, tensor in tensors.items() if name.endswith(ends)}
