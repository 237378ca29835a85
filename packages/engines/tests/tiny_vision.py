"""Tiny random vision-language models, and what plain transformers makes of a row with images."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import tiny_models
import torch
import transformers

FAMILIES = ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "qwen2_vl", "idefics3"]
START, END, IMAGE, VIDEO = range(len(tiny_models.VOCABULARY), len(tiny_models.VOCABULARY) + 4)

_QWEN = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_IDEFICS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}<end>{% endfor %}a:"
)
_TEXT = tiny_models._SIZES | {
    "hidden_size": 64,
    "head_dim": 16,
    "vocab_size": VIDEO + 1,
    "pad_token_id": tiny_models.PAD,
    "bos_token_id": None,
    "eos_token_id": tiny_models.EOS,
}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
# As in the real configs. transformers interleaves Qwen3-VL's axes anyway, but servers go by this.
_ROPE_3 = {
    "rope_parameters": _ROPE["rope_parameters"] | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_TOWER_3 = _TOWER | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
_DEEP = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_CONFIGS = {
    "qwen3_vl": (_TEXT | _ROPE_3, _TOWER_3 | _DEEP),
    "qwen3_vl_moe": (_TEXT | _ROPE_3 | _EXPERTS, _TOWER_3 | _DEEP),
    "qwen2_5_vl": (_TEXT | _ROPE, _TOWER_3 | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen2_vl": (_TEXT | _ROPE, _TOWER | {"embed_dim": 16, "hidden_size": 64}),
    "idefics3": (
        _TEXT | {"model_type": "llama"},
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 4},
    ),
}
_HOME = tempfile.TemporaryDirectory()


@functools.cache
def folder(family="qwen3_vl", seed=0, spread=0.1):
    path, (text, tower) = Path(_HOME.name) / f"{family}-{seed}-{spread}", _CONFIGS[family]
    tokenizer = tiny_models.tokenizer()
    if family == "idefics3":
        ids = {"scale_factor": 2, "pad_token_id": tiny_models.PAD}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        processor |= {"max_image_size": {"longest_edge": 16}}
        tokenizer.chat_template = _TEMPLATE.replace("IMAGE", "<image>")
    else:
        ids = {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": VIDEO}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        processor |= {"size": {"shortest_edge": 64, "longest_edge": 4096}}
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        tokenizer.chat_template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer.add_tokens(_IDEFICS if family == "idefics3" else _QWEN, special_tokens=True)
    config = transformers.AutoConfig.for_model(
        family,
        text_config=json.loads(json.dumps(text)),
        vision_config=dict(tower),
        image_token_id=IMAGE,
        **ids,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += spread * torch.randn_like(parameter)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    (path / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(path)


def picture(width, height, seed=0):
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def plain(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        path, dtype="float32", attn_implementation="eager"
    )


def plain_logits(model, tokens, pictures):
    """`[tokens, vocabulary]`, with transformers' own pixels, merging and positions."""
    tokens, inputs = torch.as_tensor(tokens)[None], {}
    if pictures:
        processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
        output = processor(images=[pictures], return_tensors="pt")
        inputs = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (tokens == IMAGE).int()
    return model(input_ids=tokens, use_cache=False, **inputs).logits[0]


def prompts(processor):
    """Tokens, pictures and images: two sizes, a twin with other pixels, two images in one, and plain text."""
    wide, twin, tall = picture(32, 16), picture(32, 16, seed=1), picture(16, 24)
    found = []
    for pictures in ([wide], [twin], [tall], [tall, wide], []):
        tokens, images = [5, 6], []
        for image in (processor(each, png=True) for each in pictures):
            tokens += [START, *image.tokens, END, 7] if image.columns else [*image.tokens, 7]
            images.append(image)
        found.append(([*tokens, 8], pictures, tuple(images)))
    return found
