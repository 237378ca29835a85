"""`treadle export`, against the `model/` that each run writes from its live engine."""

import asyncio
import fcntl
import json
import os
import runpy
import shutil
import signal
import tarfile
import threading
import types
import weakref
from pathlib import Path

import fsspec
import pytest
import tiny_models
import tiny_vision
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from treadle.engines import Engine, ModelOptions, TrainOptions, models, stored
from treadle.engines.conversion import convert_checkpoint
from treadle.protocol import UserError
from treadle.trainer import load_config

ROOT = Path(__file__).parent.parent
APP = runpy.run_path(str(ROOT / "apps/export.py"))
EXACT = {"rtol": 0, "atol": 0}
LORA = ["model.lora_rank=3", "model.lora_alpha=7"]
MERGED = [*LORA, "model.lora_export=merged"]
HALF = "model.dtype=bfloat16"


def export(*overrides):
    config = load_config(APP["Config"], None, ["export.checkpoint=run", "export.to=out", *overrides])
    asyncio.run(APP["export"](config))
    return config.export.to


def tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same(ours, theirs):
    """A run keeps frozen tensors in the precision of compute, so only their values are compared."""
    torch.testing.assert_close(tensors(ours), tensors(theirs), check_dtype=False, **EXACT)
    assert {file.name for file in Path(ours).glob("[!.]*")} == {file.name for file in Path(theirs).iterdir()}
    for file in Path(theirs).iterdir():
        if file.suffix == ".json":
            found, expected = (json.loads(Path(folder, file.name).read_text()) for folder in (ours, theirs))
            for config in (found, expected):
                config["target_modules"] = sorted(config.get("target_modules", ()))
                for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
                    part.pop("dtype", None)
            assert found == expected, file.name
        elif file.suffix != ".safetensors":
            assert Path(ours, file.name).read_bytes() == file.read_bytes()


def model(family):
    return f"model.path={(tiny_vision if family in tiny_vision.FAMILIES else tiny_models).folder(family)}"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", ["algorithm.advantage=gae", HALF, "model.overrides.rms_norm_eps=0.01"]),
        ("qwen3_moe", []),
        ("glm4_moe", [HALF]),  # its routers have buffers
        ("qwen3_vl_moe", ["model.freeze_vision=true", HALF]),
        ("idefics3", ["model.freeze_vision=true", "model.image_options.size.longest_edge=16"]),
        ("llama", LORA),
        ("llama", [*MERGED, "model.lora_targets=[q_proj,lm_head]", HALF]),
        ("gpt2", MERGED),
        ("qwen3_moe", MERGED),
        ("qwen2_vl", MERGED),
        ("qwen2", [*MERGED, "model.quantize=nf4"]),
    ],
    ids=str,
)
def test_the_export_is_the_run_s_own_model(train, family, keys):
    if family in tiny_vision.FAMILIES:
        tiny_vision.picture(16, 16).save("a.png")
        Path("train.jsonl").write_text(4 * (json.dumps({"prompt": "a<image>", "images": ["a.png"]}) + "\n"))
    Path("score.py").write_text("def vowels(solution_str):\n    return sum(solution_str.encode()) % 5")
    (line,) = train(model(family), "run.steps=1", "reward.workers=1", *keys)
    assert line["actor/grad_norm"] > 0
    assert_same(export(), "run/model")
    assert {tensor.dtype for tensor in tensors("out").values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "family", "keys"),
    [
        ("sft", "llama", ["data.answer_key=chosen"]),
        ("sft", "llama", ["data.answer_key=chosen", *LORA]),
        ("dpo", "qwen3_moe", MERGED),
        ("reward_model", "llama", [HALF]),
        ("reward_model", "qwen2", [*LORA, HALF]),
        ("reward_model", "distilbert", LORA),
    ],
    ids=str,
)
def test_so_it_is_for_the_apps_that_train_on_examples(app, task, name, family, keys):
    if family == "distilbert":
        sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 2, "n_heads": 2, "vocab_size": 64}
        config = transformers.AutoConfig.for_model(family, **sizes)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("base")
        tiny_models.tokenizer().save_pretrained("base")
    else:  # as a base model, which does not stop at the end of a turn
        Path(tiny_models.save("base", family), "generation_config.json").unlink()
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "a?", "chosen": "b", "rejected": "cd"}))
    keys = ["model.path=base", "model.dtype=float32", "data.train=pairs.jsonl", "run.dir=run", *keys]
    asyncio.run(app(name).train(load_config(app(name).Config, None, [*keys, "actor.lr=1e-2", "run.steps=2"])))
    assert_same(export(), "run/model")
    if name != "reward_model":
        assert tiny_models.END_OF_TURN in transformers.GenerationConfig.from_pretrained("out").eos_token_id
    if Path("out/adapter_config.json").exists():  # a sampler loads it so
        adapted = models.load_model(ModelOptions(path="base", lora_adapter="out"), torch.device("cpu"))
        assert tiny_models.END_OF_TURN in adapted.generation_config.eos_token_id


def test_so_it_is_for_a_student_whose_precision_was_chosen_for_it(run_app, task):
    """What was frozen is rounded as it was in the run."""
    run_app("distill", *task, f"teacher.path={tiny_models.folder()}", "run.steps=1", *MERGED, HALF)
    file = Path("run/checkpoints/step_000001/state.json")
    state = json.loads(file.read_text())
    state["config"]["model"]["dtype"] = "auto"
    file.write_text(json.dumps(state))
    assert_same(export(), "run/model")


def test_an_adapter_is_merged_on_request_and_its_moved_origins_are_named(train):
    base, adapter = shutil.copytree(tiny_models.folder(), "base"), shutil.copytree(tiny_models.adapter(), "a")
    Path("t.jinja").write_text(template := "{{ messages[0].content }}=")
    train(f"model.path={base}", f"model.lora_adapter={adapter}", "data.chat_template=t.jinja", "run.steps=1")
    assert_same(export(), "run/model")
    keys = ["export.lora=merged"]
    for key, old in (("base", "base"), ("base_adapter", "a"), ("chat_template", "t.jinja")):
        Path(old).rename(f"moved_{old}")
        with pytest.raises(UserError, match=f"If it has moved, set export.{key}"):
            export(*keys)
        keys.append(f"export.{key}=moved_{old}")
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(
        tiny_models.plain(export(*keys))(tokens).logits,
        tiny_models.with_adapter("llama", "run/model")(tokens).logits,
    )
    assert not Path("out/adapter_config.json").exists()
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == template
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [1, 2]


def test_a_run_a_step_and_a_url_each_name_a_checkpoint(train):
    url = f"memory://{Path.cwd().name}"
    train("run.steps=1", f"run.checkpoints={url}")
    first = tensors("run/model")
    train("run.steps=2", f"run.checkpoints={url}")
    for place in ("run", url, f"{url}/step_000002/"):
        assert_same(export(f"export.checkpoint={place}"), "run/model")
    torch.testing.assert_close(tensors(export(f"export.checkpoint={url}/step_000001")), first, **EXACT)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def released(task):
    """Unpacks a run of the first format, and gives the key that names its base."""
    with tarfile.open(ROOT / "tests/released/format_1.tar.xz") as archive:
        archive.extractall(filter="data")
    return f"export.base={tiny_models.folder(spread=0.02)}"


def test_a_checkpoint_of_format_1_is_exported_in_any_precision(released, train):
    export(released)
    export(released, "export.dtype=bfloat16", "export.to=half")
    train("algorithm.advantage=gae", "run.steps=2")  # it has no steps left, and writes model/
    assert_same("out", "run/model")
    rounded = {name: tensor.bfloat16() for name, tensor in tensors("run/model").items()}
    torch.testing.assert_close(tensors("half"), rounded, **EXACT)
    loaded = transformers.AutoModelForCausalLM.from_pretrained("half")
    assert loaded.dtype == torch.bfloat16
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("export.checkpoint=absent", "export.checkpoint: there is no checkpoint in"),
        ("export.checkpoint=score.py", "export.checkpoint: there is no checkpoint in"),
        ("export.checkpoint=nothing://here", "export.checkpoint: cannot read nothing://here"),
        (
            f"export.base={tiny_models.folder('qwen2')}",
            "export.base: .* was not trained from .* does not fit",
        ),
        ("export.lora=merged", "export.lora: this has no effect"),
        ("export.base_adapter=run", "export.base_adapter: this has no effect"),
        ("export.to=run", "export.to: .* holds checkpoints/.*, which no export wrote"),
        ("export.to=score.py", "export.to: .* is a file"),
        ("export.to=score.py/out", "export.to: cannot write to"),
        ("export.to=.", "export.to: .* is the working folder"),
        (f"export.to={tiny_models.folder(spread=0.02)}", "export.to: .* is the run's model.path"),
    ],
)
def test_what_cannot_be_done_is_named_and_nothing_is_written(released, key, message):
    before = sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=message):
        export(released, key)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_damaged_checkpoint_exits_with_a_message(released, name, capsys):
    os.truncate(f"run/checkpoints/step_000002/actor/{name}", 1000)
    with pytest.raises(SystemExit, match="2"):
        APP["main"](["export.checkpoint=run", "export.to=out", released])
    assert "step_000002/actor is damaged" in capsys.readouterr().err
    assert not list(Path().glob("*out*"))


def test_only_an_untouched_export_is_replaced(released):
    Path("out").mkdir()
    export(released)
    export(released, "export.dtype=float16")
    for name in ("README.md", "config.json"):
        Path("out", name).write_text("mine")
        with pytest.raises(UserError, match=f"holds {name}, which no export wrote"):
            export(released)
        assert Path("out", name).read_text() == "mine"
        Path("out", name).unlink()
    with Path(".out.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="another export is writing"):
            export(released)
    assert {tensor.dtype for tensor in tensors("out").values()} == {torch.float16}


def test_the_output_is_whole_at_every_moment_and_a_signal_ends_the_work(released, monkeypatch):
    before, reads, load = tensors(export(released)), [], dcp.load
    Path(".out.partial").mkdir()  # as a kill leaves it
    Path(".out.partial/part-7").touch()
    over = threading.Event()
    monkeypatch.setattr("treadle.trainer.exporting.threading", types.SimpleNamespace(Event=lambda: over))

    def watched(*args, **options):
        torch.testing.assert_close(tensors("out"), before, **EXACT)
        reads.append(load(*args, **options))
        if len(reads) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            assert over.wait(60)

    monkeypatch.setattr(dcp, "load", watched)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        APP["main"](["export.checkpoint=run", "export.to=out", "export.dtype=bfloat16", released])
    assert len(reads) == 3
    assert [path.name for path in Path().glob("*out*")] == ["out"]
    torch.testing.assert_close(tensors("out"), before, **EXACT)


@pytest.mark.parametrize("keys", [{}, {"lora_rank": 2, "lora_export": "merged"}], ids=["full", "merged"])
def test_one_file_s_tensors_are_held_at_a_time(tmp_path, monkeypatch, keys):
    config = tiny_models.plain(tiny_models.folder("qwen3_moe")).config
    config.num_hidden_layers = 12
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "base")
    options = ModelOptions(path=str(tmp_path / "base"), dtype="float32", **keys)
    engine = Engine(options, TrainOptions(), device=torch.device("cpu"))
    engine.save(tmp_path / "saved")
    engine.export(tmp_path / "own")
    del engine
    held, peaks = weakref.WeakSet(), []

    def note(tensor):
        held.add(tensor.untyped_storage())
        peaks.append(sum(storage.nbytes() for storage in held))
        return tensor

    for owner, name in ((stored.SavedWeights, "read"), (stored.BaseWeights, "take")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: note(real(*args)))
    monkeypatch.setattr("treadle.engines.export._FILE_BYTES", 1)
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _, __, parameter: None if parameter.is_meta else note(parameter)
    ):
        convert_checkpoint(str(tmp_path / "saved"), options, tmp_path / "out")
    whole = tensors(tmp_path / "own")
    assert max(peaks) < sum(tensor.nbytes for tensor in whole.values()) / 5
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 13
    torch.testing.assert_close(tensors(tmp_path / "out"), whole, **EXACT)
    assert tiny_models.plain(tmp_path / "out").config.num_hidden_layers == 12


def test_tensors_that_stay_in_the_checkpoint_s_file_are_exported_exactly(tmp_path, monkeypatch):
    options = ModelOptions(path=tiny_models.folder("qwen3_moe"), dtype="float32")
    engine = Engine(options, TrainOptions(), device=torch.device("cpu"))
    engine.save(tmp_path / "saved")
    engine.export(tmp_path / "own")
    monkeypatch.setattr(stored, "_LEAST_MAPPED", 0)
    monkeypatch.delattr(stored.SavedWeights, "read")
    convert_checkpoint(str(tmp_path / "saved"), options, tmp_path / "out")
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "own"), **EXACT)
    os.truncate(tmp_path / "saved/__0_0.distcp", 1000)
    with pytest.raises(UserError, match="is damaged"):
        convert_checkpoint(str(tmp_path / "saved"), options, tmp_path / "again")


def test_an_output_layer_that_only_the_config_ties_stays_apart(tmp_path):
    base = shutil.copytree(tiny_models.folder(), tmp_path / "base")
    weights = tensors(base)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    options = ModelOptions(path=str(base), dtype="float32")
    Engine(options, TrainOptions(), device=torch.device("cpu")).save(tmp_path / "saved")
    convert_checkpoint(str(tmp_path / "saved"), options, tmp_path / "out")
    torch.testing.assert_close(tiny_models.plain(tmp_path / "out").state_dict(), weights, **EXACT)
