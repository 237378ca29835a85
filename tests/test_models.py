"""Whole runs on mixtures of experts, with adapters, and on pictures."""

import io
import json
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest
import tiny_models
import tiny_vision
import torch
import transformers
from safetensors.torch import load_file

from treadle.engines import Engine, ModelOptions
from treadle.protocol import UserError
from treadle.rollout.servers.model import Outline
from treadle.trainer import load_config
from treadle.trainer.data import pictures


def test_a_mixture_of_experts_trains_on_the_samplers_routes(train):
    path = tiny_models.folder("qwen3_moe", spread=0.02)
    keys = ["rollout.router_replay=true", "actor.router_aux_coef=0.01", "algorithm.kl_coef=0.01"]
    for line in train(f"model.path={path}", "data.val=val.jsonl", *keys)[1:]:
        assert line["training/rollout_probs_diff_mean"] < 1e-5
        assert 1 <= line["actor/expert_load_max"] <= 2
        assert 0.9 < line["actor/router_aux_loss"] < 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["rollout.router_replay=true"], "rollout.router_replay: .* no experts"),
        (["actor.router_aux_coef=0.1"], "actor.router_aux_coef: .* no experts"),
        ([f"model.path={tiny_models.adapter()}"], "is an adapter. Put it in model.lora_adapter"),
        (["model.quantize=nf4"], "model.quantize: this has no effect without"),
        (["model.lora_rank=2", "actor.offload_model=true"], "actor.offload_model: with LoRA"),
        (["model.lora_rank=2", "model.lora_targets=[lm_head]", "rollout.backend=sglang"], "sglang ties"),
        (["model.freeze_vision=true"], "model.freeze_vision: this has no effect"),
    ],
)
def test_keys_that_the_model_or_the_sampler_cannot_follow_are_refused(train, keys, message):
    with pytest.raises(UserError, match=message):
        train(*keys)


def test_a_run_with_an_adapter_learns_resumes_and_exports(train):
    keys = ["model.lora_rank=4", "model.lora_alpha=32", "algorithm.kl_coef=0.001"]
    whole = train(*keys, "run.steps=4", "run.dir=whole")
    train(*keys, "run.steps=2")
    for line, expected in zip(train(*keys, "run.steps=4"), whole, strict=True):
        assert line["actor/kl_loss"] == expected["actor/kl_loss"]
        assert line["training/rollout_probs_diff_mean"] < 1e-5
    assert whole[0]["actor/kl_loss"] < 1e-8 < whole[-1]["actor/kl_loss"]
    paths = ("run/model", "whole/model", tiny_models.folder(spread=0.02))
    resumed, unbroken, base = (tiny_models.plain(path)(torch.arange(9)[None]).logits for path in paths)
    assert resumed.equal(unbroken)
    assert not resumed.allclose(base, atol=1e-3)
    with pytest.raises(UserError, match=r"model\.lora_alpha: this is 8"):
        train(*keys, "model.lora_alpha=8")


def test_a_run_goes_on_from_an_adapter_which_is_also_its_reference(train):
    keys = [f"model.path={tiny_models.folder()}", f"model.lora_adapter={tiny_models.adapter()}"]
    first, second = train(*keys, "algorithm.kl_coef=0.001", "run.steps=2")
    assert first["actor/kl_loss"] < 1e-8 < second["actor/kl_loss"]
    assert second["training/rollout_probs_diff_mean"] < 1e-5


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_vl_moe", ["rollout.router_replay=true"]),
        ("idefics3", ["model.lora_rank=2", "model.lora_export=merged"]),
    ],
)
def test_a_run_trains_on_bytes_paths_and_text_together(train, family, keys):
    stored = [
        {
            "prompt": [{"role": "user", "content": "<image>a?" * len(sizes) or "b?"}],
            "images": [{"bytes": png(tiny_vision.picture(*size)), "path": None} for size in sizes],
        }
        for sizes in ([(32, 16)], [(16, 24), (8, 8)], [])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), "stored.parquet")
    Path("data").mkdir()
    tiny_vision.picture(24, 24).convert("RGBA").save("data/a.png")
    Path("data/paths.jsonl").write_text(json.dumps({"prompt": "c<image>", "images": ["a.png"]}))
    sources = ["data.train=[stored.parquet,data/paths.jsonl]", "data.val=stored.parquet"]
    lines = train(f"model.path={tiny_vision.folder(family)}", *sources, "run.steps=2", *keys)
    assert all(
        line["training/rollout_probs_diff_mean"] < 1e-5 < line["actor/grad_norm"] for line in lines[1:]
    )
    prompts = [
        json.loads(line)["prompt"] for line in Path("run/samples/val_000000.jsonl").read_text().splitlines()
    ]
    placeholder, counts = ("<image>", [12, 40, 0]) if family == "idefics3" else ("<|image_pad|>", [8, 7, 0])
    assert [prompt.count(placeholder) for prompt in prompts] == counts
    assert tiny_vision.plain("run/model").config.model_type == family
    assert transformers.AutoImageProcessor.from_pretrained("run/model").size


def test_qwen3_vl_s_experts_are_exported_and_served_as_its_published_files_hold_them(tmp_path):
    options = ModelOptions(path=tiny_vision.folder("qwen3_vl_moe"))
    Engine(options).export(tmp_path)
    own = tiny_vision.plain(options.path).state_dict()
    torch.testing.assert_close(tiny_vision.plain(tmp_path).state_dict(), own, rtol=0, atol=0)
    for tensors in (load_file(tmp_path / "model.safetensors"), Outline(options).as_saved(own)):
        experts = "model.language_model.layers.0.mlp.experts"
        assert tensors[f"{experts}.gate_up_proj"].shape == (4, 64, 32)  # [experts, hidden, 2 x inner]
        assert tensors[f"{experts}.down_proj"].equal(own[f"{experts}.down_proj"].mT)


def test_a_picture_of_16_bits_keeps_its_shades():
    shades = np.arange(256, dtype=np.uint16).reshape(16, 16)
    (picture,) = pictures.decode("here", (png(PIL.Image.fromarray(shades * 257)),))
    assert (np.asarray(picture) == shades[..., None]).all()


def test_a_bad_image_of_a_data_set_names_its_row(train):
    whole = png(tiny_vision.picture(64, 64))
    rows = {"prompt": ["<image>"] * 2, "images": [[{"bytes": whole}], [{"bytes": whole[:200]}]]}
    features = datasets.Features({"prompt": datasets.Value("string"), "images": [datasets.Image()]})
    datasets.Dataset.from_dict(rows, features).to_parquet("set/train.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
        with pytest.raises(UserError, match="row 2, image 1: cannot read it"):
            train(f"model.path={tiny_vision.folder()}", "data.train=set")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"images": ["absent.png"]},
            r"row 2, image 1 \(.*absent.png\): cannot read it: there is no such file",
        ),
        ({"images": ["score.py"]}, "row 2, image 1 .*: it is none of PNG"),
        ({"images": ["cut.png"]}, "row 2, image 1 .*: cannot read it"),
        ({"images": ["huge.png"]}, "row 2, image 1 .*: it has over 50,000,000 pixels"),
        ({"images": [3]}, "row 2, image 1: this must be bytes or a local path"),
        ({"images": ["data:image/png;base64,AAAA"]}, "row 2, image 1: this must be bytes or a local path"),
        ({"images": [], "image": "a.png"}, "row 2: the prompt shows <image>, .* has prompt, images, image"),
        ({"images": ["thin.png"]}, "row 2: the image processor"),
        ({"images": ["a.png", "a.png"]}, "row 2: the row has 2 images, and its prompt shows 1"),
        ({"images": ["a.png"] * 9, "prompt": "<image>" * 9}, "row 2: the prompt has 599 tokens"),
    ],
)
def test_a_bad_image_is_an_error_that_names_its_row(train, row, message):
    Path("a.png").write_bytes(whole := png(tiny_vision.picture(64, 64)))
    Path("cut.png").write_bytes(whole[: len(whole) // 2])
    tiny_vision.picture(900, 1).save("thin.png")
    if "huge.png" in row["images"]:
        PIL.Image.new("1", (8000, 8000)).save("huge.png")
    good = {"prompt": "<image>", "images": ["a.png"]}
    Path("train.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | row)}")
    with pytest.raises(UserError, match=message):
        train(f"model.path={tiny_vision.folder()}")


@pytest.mark.parametrize("name", ["qwen3_4b_lora", "qwen2_5_0_5b_ppo"])
def test_a_full_size_config_is_valid(ppo, name):
    config = load_config(ppo.Config, Path(__file__).parent.parent / f"configs/models/{name}.yaml", [])
    assert config.model.has_adapter == ("lora" in name)
    assert config.objective().needs_critic == ("ppo" in name)
