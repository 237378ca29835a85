"""A run that is stopped, killed or short of disk loses nothing."""

import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from treadle import trainer
from treadle.protocol import UserError

ROOT = Path(__file__).parent.parent

# It imports once and forks each attempt. A step is short, so about half of the kills fall in a save.
KILLER = """
import os, random, runpy, signal, sys, time
from pathlib import Path
import torch.distributed.checkpoint, transformers.models.llama.modeling_llama

main, generator = runpy.run_path(sys.argv[1])["main"], random.Random(0)
for attempt in range(21):
    if not (child := os.fork()):
        main(sys.argv[2:])
        os._exit(0)
    if attempt < 20:
        while not Path(f"run/samples/train_{2 * attempt + 1:06}.jsonl").exists():
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.06))
        os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    saving = any(Path("run/checkpoints").glob(".step_*"))
    print("ended", os.waitstatus_to_exitcode(status), saving, flush=True)
"""


def weights(folder):
    return load_file(f"{folder}/model/model.safetensors")


def checkpoints(folder="run"):
    return sorted(int(path.name.removeprefix("step_")) for path in Path(folder, "checkpoints").iterdir())


def test_twenty_kills_end_with_the_unbroken_run_s_weights_and_leave_no_process(train, task):
    options = ["run.steps=60", "run.save_every=1", "run.keep_checkpoints=1", "actor.lr=1e-3"]
    command = [sys.executable, "-c", KILLER, str(ROOT / "apps/ppo.py"), *task, *options]
    ends = [
        line.split()
        for line in subprocess.check_output(command, text=True).splitlines()
        if line.startswith("ended")
    ]
    assert [status for _, status, _ in ends] == ["-9"] * 20 + ["0"]
    assert any(during_a_save == "True" for *_, during_a_save in ends)
    here = [p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(Path.cwd())]
    assert not [p for p in here if "worker.py" in " ".join(p.info["cmdline"])]

    train(*options, "run.dir=unbroken", "run.save_every=0")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()] == [
        *range(1, 61)
    ]


@pytest.mark.parametrize(("during", "saved"), [("generation", 2), ("update", 3)])
def test_a_signal_saves_and_the_resumed_run_equals_an_unbroken_one(train, during, saved, monkeypatch):
    options = ("run.steps=5", "run.save_every=0", "algorithm.filter_groups=score", "actor.lr=1e-3")
    train(*options, "run.dir=unbroken")
    owner, name = {
        "generation": (trainer.stream.Stream, "next"),
        "update": (trainer.Objective, "with_advantages"),
    }[during]
    real, calls = getattr(owner, name), []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, signalling)
        with pytest.raises(trainer.Stopped, match="SIGTERM"):
            train(*options)
    assert checkpoints() == [saved]
    train(*options)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_the_clock_saves_and_then_asks_for_a_requeue(ppo, task, train):
    with pytest.raises(SystemExit) as stopped:
        ppo.main([*task, "run.steps=1000000", "run.save_every=0", "run.max_minutes=0.1"])
    assert stopped.value.code == 75
    assert checkpoints() == [len(Path("run/metrics.jsonl").read_text().splitlines())]
    train("run.dir=often", "run.save_every=0", "run.save_minutes=1e-9", "run.keep_checkpoints=9")
    assert checkpoints("often") == [1, 2, 3]


def test_the_best_checkpoint_stays_across_a_resume(train):
    """Validation is scored by how often it has run, and the second is the best."""
    Path("score.py").write_text("""
from pathlib import Path
def vowels(solution_str, data_source):
    done = len(list(Path("run/samples").glob("val_*")))
    return -abs(done - 2) if data_source == "val" else len(solution_str)
""")
    options = ("data.val=val.jsonl", "run.eval_every=1", "run.keep_best=true", "run.keep_checkpoints=1")
    train(*options)
    assert checkpoints() == [2, 3]
    train(*options, "run.steps=5")
    assert checkpoints() == [2, 5]


def test_a_new_run_starts_from_a_checkpoint_which_is_also_its_reference(train):
    train("run.dir=first", "run.steps=6")
    options = (
        "run.start_from=first/checkpoints/step_000006",
        "algorithm.kl_coef=0.1",
        "algorithm.advantage=gae",
    )
    train(*options, "actor.lr=0", "run.steps=1")
    lines = train(*options, "actor.lr=0", "run.steps=2")
    assert [line["actor/kl_loss"] for line in lines] == pytest.approx([0, 0], abs=1e-6)
    torch.testing.assert_close(weights("run"), weights("first"), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"run\.start_from: .* is no checkpoint"):
        train("run.start_from=first", "run.dir=other")


@pytest.mark.parametrize("staleness", [1, 4])
def test_overlapping_steps_learn_within_their_bound_and_train_each_prompt_once(train, staleness):
    options = (f"rollout.max_staleness={staleness}", "rollout.n=8", "actor.lr=5e-3", "data.epochs=10")
    train(*options, "run.steps=9", "run.save_every=0")
    lines = train(*options, "run.steps=null")
    assert max(line["training/staleness/max"] for line in lines) == staleness
    assert max(abs(line["rollout_corr/rollout_is_mean"] - 1) for line in lines) > 1e-3
    assert (
        statistics.fmean(line["critic/score/mean"] for line in lines[-3:])
        > lines[0]["critic/score/mean"] + 0.3
    )
    files = sorted(Path("run/samples").glob("train_*"))
    groups = [json.loads(line)["group"] for file in files for line in file.read_text().splitlines()]
    assert sorted(groups) == sorted([*range(100)] * 8)
