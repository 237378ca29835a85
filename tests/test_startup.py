"""No key is lost, and a fault is named before any weights load."""

import dataclasses
import dis
import json
import re
import shutil
import sys
import typing
from pathlib import Path

import pytest
import tiny_models
import yaml

from treadle.engines import models
from treadle.protocol import UserError
from treadle.trainer import load_config
from treadle.trainer.config.reading import keys_of
from treadle.trainer.values import as_override


@pytest.fixture
def weightless(task):
    """A model that would end any run which got as far as its weights."""
    shutil.copytree(tiny_models.folder(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    return "model.path=weightless"


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        "odd",
        "odd.lr",
        "actor.odd",
        "actor.lr.odd",
        "algorithm.loss_options.odd",
        "algorithm.advantage_options.odd",
        "correction.reject.odd",
        "reward.options.odd",
        "model.overrides.odd",
    ],
)
def test_an_unknown_key_at_any_depth_fails_by_name(train, weightless, key, in_file):
    tree = 1
    for name in reversed(key.split(".")):
        tree = {name: tree}
    Path("keys.yaml").write_text(yaml.safe_dump(tree))
    if in_file and key == "actor.lr.odd":  # the task's own override would replace it
        Path("keys.yaml").write_text("actor: {epochs: {odd: 1}}")
    with pytest.raises(UserError, match="odd"):
        train(weightless, file=Path("keys.yaml")) if in_file else train(weightless, f"{key}=1")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"prompt": None, "question": "x"}, "'prompt'"),
        ({"data_source": "nobody/knows"}, "nobody/knows"),
        ({"prompt": "x" * 1000}, "tokens"),
    ],
    ids=["missing column", "unknown reward", "overlong prompt"],
)
def test_a_fault_in_the_last_row_is_reported_by_row_before_any_weights_load(train, weightless, last, message):
    row = {"prompt": "1+1=", "answer": "2", "data_source": "openai/gsm8k"}
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*[row] * 99, row | last]))
    with pytest.raises(UserError, match=f"rows.jsonl, row 100: .*{message}"):
        train(weightless, "data.train=rows.jsonl", "reward.function=auto")


def test_a_run_with_no_trainable_parameters_is_refused(train, monkeypatch):
    adapt = models.adapt
    monkeypatch.setattr(models, "adapt", lambda model, *a, **k: adapt(model.requires_grad_(False), *a, **k))
    with pytest.raises(UserError, match="has no trainable parameters"):
        train()


def another_value(key, value):
    kinds = (key.type, *typing.get_args(key.type))
    choices = [
        c for kind in kinds if typing.get_origin(kind) is typing.Literal for c in typing.get_args(kind)
    ]
    if choices:
        return next(choice for choice in choices if choice != value)
    if isinstance(value, tuple) and (value or float in kinds):
        return [0.5] * max(len(value), 1)
    if bool in kinds:
        return not value
    if int in kinds or float in kinds:
        return (value or 1) + 1 if int in kinds else (value or 1) / 2
    if typing.get_origin(key.type) is dict:
        return {"name": "text"}
    return "text" if str in kinds or Path in kinds else [1] if "int" in str(key.type) else ["text"]


def test_an_option_that_a_run_does_not_read_is_refused(ppo, task, train, monkeypatch):
    """Checking, copying or writing out a config does not count as reading it."""
    keys, read = keys_of(ppo.Config), set()
    sections = {kind: name for name, kind in typing.get_type_hints(ppo.Config).items()}
    config = load_config(ppo.Config, None, task)

    def noting(options, name):
        frame = sys._getframe(1)
        by_name = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "LOAD_ATTR"
        if by_name and not re.search("post_init|refuse|^_?check|^__(eq|hash)", frame.f_code.co_name):
            read.add(f"{sections.get(type(options))}.{name}")
        return object.__getattribute__(options, name)

    with monkeypatch.context() as patch:
        for kind in filter(dataclasses.is_dataclass, sections):
            patch.setattr(kind, "__getattribute__", noting)
        train()
    assert {"actor.lr", "rollout.n"} <= read
    assert not {"critic.lr", "judge.url"} & read

    accepted = []
    for name in keys.keys() - read:
        value = getattr(getattr(config, keys[name].section), keys[name].field.name)
        try:
            load_config(ppo.Config, None, [*task, as_override(name, another_value(keys[name], value))])
        except UserError:
            continue
        accepted.append(name)
    # The data is opened by its keys' names, and requests carry copies of the sampling options: see below.
    unseen = {"data.train", "data.val", "rollout.stop", "rollout.top_k", "rollout.top_p"}
    # These are for a model with images and an async reward, of which a config alone cannot tell: see below.
    conditional = {"model.image_options", "reward.concurrency"}
    assert set(accepted) - unseen - conditional == set()


@pytest.mark.parametrize(
    "line", ["model.image_options={size: 8}", "reward.concurrency=2", "reward.batch_size=2"]
)
def test_an_option_for_another_kind_of_model_or_reward_is_refused(train, weightless, line):
    with pytest.raises(UserError, match=f"{line.partition('=')[0]}: this has no effect"):
        train(weightless, line)


def test_options_of_the_optimizer_and_the_sampler_change_the_weights(train):
    def weights(*overrides):
        train("run.steps=2", "run.save_every=0", *overrides)
        content = Path("run/model/model.safetensors").read_bytes()
        shutil.rmtree("run")
        return content

    plain = weights()
    assert weights() == plain
    options = (
        "actor.schedule=linear actor.betas=[0.5,0.5] actor.weight_decay=0.1 actor.grad_clip=1e-9 "
        "rollout.top_p=0.5 rollout.top_k=5 rollout.stop=e"
    )
    assert [option for option in options.split() if weights(option) == plain] == []


def test_the_heap_is_warmed_for_the_weights_in_the_files_and_for_no_model_that_is_absent(tmp_path):
    path = tiny_models.save(tmp_path)
    assert models.stored_weights(path) == tiny_models.plain(path).num_parameters()
    (tmp_path / "model.safetensors").write_bytes(b"broken")
    for absent in (path, "nobody/nothing", "/no/such/folder", "not a name", str(tmp_path / "config.json")):
        assert models.stored_weights(absent) == 0
