"""The app as a process: its exit status and what it prints."""

import functools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny_models
import yaml

from treadle.trainer import load_config
from treadle.trainer.folder import RunFolder

ROOT = Path(__file__).parent.parent


def command(*arguments, **options):
    program = [sys.executable, str(ROOT / "apps/ppo.py"), *arguments]
    return subprocess.run(program, capture_output=True, text=True, check=False, **options)


FAULTS = {
    "misspelt key": (["actor.lrr=1"], "actor.lrr: unknown key. Did you mean actor.lr?"),
    "missing column": (["data.prompt_key=question"], "train.jsonl, row 1: no value for 'question'"),
    "broken last row": (["data.val=broken.jsonl"], "broken.jsonl, row 6: not valid JSON"),
    "overlong prompt": (["data.max_prompt_tokens=11"], "train.jsonl, row 3: the prompt has 12 tokens"),
    "reward that does not import": (["reward.function=bad.py:f"], "bad.py:f: ModuleNotFoundError"),
    "unknown reward": (["reward.function=gsm9k"], "reward.function: 'gsm9k' is not a built-in"),
    "missing model": (["model.path=./nowhere"], "model.path: "),
    "group of one": (["rollout.n=1"], "rollout.n: "),
    "option of a critic": (["critic.lr=0.1"], "critic.lr: this has no effect"),
    "small cache": (["rollout.cache_tokens=10"], "rollout.cache_tokens: "),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_exits_with_status_2_before_any_weights_load(ppo, task, fault, capfd):
    shutil.copytree(tiny_models.folder(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("broken.jsonl").write_text(Path("val.jsonl").read_text() + '{"prompt": "cut')
    Path("bad.py").write_text("import no_such_module")
    overrides, message = FAULTS[fault]
    capfd.readouterr()
    with pytest.raises(SystemExit) as stopped:
        ppo.main([*task, "model.path=weightless", *overrides])
    printed = capfd.readouterr().err
    assert stopped.value.code == 2
    assert message in printed
    assert len(printed.splitlines()) <= 2
    assert not Path("run").exists()


def test_the_backend_has_no_default(task):
    result = command(*(argument for argument in task if argument != "rollout.backend=native"))
    assert (result.returncode, result.stderr) == (
        2,
        "error: rollout.backend: this key is required. Set it to native or vllm or sglang.\n",
    )


def test_a_reward_that_always_fails_stops_the_run_and_is_shown(task):
    Path("score.py").write_text("def vowels(solution_str):\n    raise KeyError('[bold]oops')")
    result = command(*task, "rollout.n=16")
    assert result.returncode == 2
    assert "KeyError: '[bold]oops'" in result.stdout
    assert "KeyError: '[bold]oops'" in result.stderr
    assert "score.py, line 2" in result.stderr
    assert "Traceback" not in result.stderr


def test_under_bazel_run_paths_start_where_the_user_stands(task, monkeypatch):
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(Path.cwd()))
    result = command(*task, cwd="/")
    assert (result.returncode, result.stderr) == (0, "")
    assert Path("run/model/model.safetensors").exists()


def test_a_second_live_run_in_a_folder_is_refused(ppo, task, capsys):
    with RunFolder(Path("run")).locked(), pytest.raises(SystemExit):
        ppo.main(task)
    assert "another run is using" in capsys.readouterr().err


def test_print_config_touches_no_file(ppo, task, capsys):
    capsys.readouterr()
    ppo.main([*task, "--print-config", "data.train=absent.jsonl"])
    assert yaml.safe_load(capsys.readouterr().out)["algorithm"]["advantage"] == "grpo"
    assert not Path("run").exists()


SHIPPED = sorted(
    file
    for file in ROOT.glob("configs/**/*.yaml")
    if file.parent.name not in ("cluster", "distill", "eval", "preferences")
)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_each_shipped_config_is_valid(ppo, file):
    config = load_config(ppo.Config, file)
    data = Path(config.data.train)
    if data.parent == ROOT / "examples/gsm8k/data":  # its script writes it
        data = data.parent.with_name("prepare.py")
    assert data.exists() if data.is_absolute() else len(data.parts) == 2  # or else a hub id


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_run_and_what_its_reward_started(task, stop):
    Path("score.py").write_text(
        "import os, subprocess\ndef vowels():\n"
        "    child = subprocess.Popen(['sleep', '600'])\n"
        "    os.symlink(str(child.pid), 'pid')\n    child.wait()"
    )
    program = [sys.executable, str(ROOT / "apps/ppo.py"), *task, "reward.workers=1"]
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a test runner may ignore it
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as run:  # noqa: PLW1509
        while not Path("pid").is_symlink() and run.poll() is None:
            time.sleep(0.1)
        child = psutil.Process(int(Path("pid").readlink().name))
        run.send_signal(stop)
        assert run.communicate()[1] == f"Saved and stopped: {stop.name}. The same command resumes.\n"
    assert run.returncode == 128 + stop
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("damage", "message"), [("tokenizer*", "has no tokenizer files"), ("*.safetensors", "cannot load")]
)
def test_an_incomplete_model_folder_is_named(ppo, task, damage, message, capsys):
    shutil.copytree(tiny_models.folder("gemma2"), "partial", ignore=shutil.ignore_patterns(damage))
    if not Path("partial/model.safetensors").exists():
        Path("partial/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SystemExit):
        ppo.main([*task, "model.path=partial"])
    assert message in capsys.readouterr().err
