"""What a real run records, shows and tracks. The page and each tracker are tested in packages/trainer."""

import functools
import http.server
import json
import os
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import tiny_models
import torch

from treadle.protocol import Completion, UserError
from treadle.rollout import Transcript
from treadle.trainer import Needs, load_config
from treadle.trainer.batching import as_group, join_groups
from treadle.trainer.data import Prompt
from treadle.trainer.episodes import Episode
from treadle.trainer.samples import trained_samples
from treadle.trainer.tracking import trackers

HERE = Path(__file__).parent

OWN = """
class Vowels:
    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "more", sum(map(reply.count, "aeiou")) / 8, self.turns == 2

def leaky(solution_str, ground_truth, api_key):
    if ground_truth == "3":
        raise ValueError(f"\\x1b[2J{api_key} was refused")
    return 1
"""


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text(), re.DOTALL)[1])["runs"]


def test_samples_hold_each_episode_s_advantage_and_trained_tokens(train, app):
    Path("own.py").write_text(OWN)
    agent = ["agent.environment=own.py:Vowels", "agent.turn_tokens=4", "reward.function=null"]
    (step,) = train(*agent, "run.steps=1", "run.prompts_per_step=6", "run.samples_per_step=12")
    samples = lines("run/samples/train_000001.jsonl")
    assert [sample["group"] for sample in samples] == [0] * 4 + [1] * 4 + [2] * 4
    rewards = torch.tensor([sample["reward"] for sample in samples]).view(3, 4)
    expected = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    assert expected.any()
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert step["training/zero_variance_groups"] < 1
    for sample in samples:
        ((first, between, second),) = (row["spans"] for row in sample["rows"])
        assert [span["trained"] for span in (first, between, second)] == [True, False, True]
        assert "more" in between["text"]
        assert re.sub(r"<\w+>", "", second["text"]) == sample["response"]
        assert first["advantage"] == second["advantage"] == pytest.approx(sample["advantage"], abs=1e-5)
    app("report").main(["run"])
    (shown,) = data_of("run/report.html")[0]["transcripts"]
    roles = [message["role"] for message in shown["groups"][0]["samples"][0]["messages"]]
    assert roles[:3] == ["assistant", "user", "assistant"]  # the prompt is shown apart
    assert [each["rows"] for group in shown["groups"] for each in group["samples"]] == [
        sample["rows"] for sample in samples
    ]


def test_failed_split_and_filtered_episodes_get_their_own_advantages_without_the_batch_s_tokens():
    def episode(group, score, *rows):
        prompt = Prompt("row", torch.tensor([1, 2]).numpy(), "a", None, {}, {}, [])
        transcripts = [Transcript() for _ in rows]
        for transcript, (seen, written) in zip(transcripts, rows, strict=True):
            transcript.observe(seen)
            count = len(written)
            transcript.act(
                Completion(tokens=written, logp=[0.0] * count, versions=[0] * count, stop_reason="stop")
            )
        return Episode(group, prompt, transcripts, "", score and {"score": score}, None)

    keep = Needs(transcripts=True)
    bare = as_group([episode(4, 1, ([1, 2], [3]))], Needs())
    split = episode(5, 1, ([1, 2], [0, 4]), ([9], [5]))
    whole = as_group([episode(5, None, ([1, 2], [6])), split, episode(5, 2, ([1, 2], [7]))], keep)
    filtered = as_group([episode(3, 1, ([1, 2], [8]))], keep)
    batch = join_groups([bare, whole])
    batch.set_flat("advantages", batch.flat("tokens") * 10.0)
    batch = batch.select("loss_mask", "advantages", "groups", "episodes")  # as on Ray
    samples = trained_samples([*bare.outcomes, *whole.outcomes, *filtered.outcomes], batch, 9, str)

    def spans(sample):
        return [tuple(span.values()) for row in sample.get("rows", []) for span in row["spans"]]

    assert [(sample["group"], sample.get("advantage"), spans(sample)) for sample in samples] == [
        (5, None, [("[6]", 1, False)]),
        (5, 30, [("[0, 4]", 2, True, 20), ("[9]", 1, False), ("[5]", 1, True, 50)]),
        (5, 70, [("[7]", 1, True, 70)]),
        (4, 30, []),
        (3, None, [("[8]", 1, False)]),
    ]


@pytest.fixture
def site(task):
    """Serves the task's files."""

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=functools.partial(server.serve_forever, 0.05)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_tracked_run_resumes_names_its_illness_once_and_leaks_nothing(
    ppo, app, task, site, capfd, monkeypatch
):
    monkeypatch.setattr(trackers, "_LAST_WAIT", 600)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    Path("own.py").write_text(OWN)
    command = [*task, "reward.function=own.py:leaky", "reward.options.api_key=SECRET-one"]
    command += [f"data.val=http://me:SECRET-two@{site}/val.jsonl", "tracking.to=tensorboard"]
    ppo.main([*command, "run.steps=3"])
    state = Path("run/checkpoints/step_000003/state.json")
    assert "SECRET" not in state.read_text()
    tracked = json.loads(Path("run/tracking/tensorboard.json").read_text())
    ppo.main([*command, "run.steps=7"])
    assert json.loads(Path("run/tracking/tensorboard.json").read_text()) == tracked | {"step": 7}
    said = "".join(capfd.readouterr())
    assert said.count("warning: No reward variance") == 1
    assert "\\x1b[2J(hidden) was refused" in said

    app("report").main(["run"])
    ppo.main([*command, "--print-config"])
    for wrong in (["--config=run/config.yaml"], [*command, f"data.train=http://{site}/no.csv?sig=SECRET-3"]):
        with pytest.raises(SystemExit, match="2"):
            ppo.main(wrong)
    sys.excepthook(OSError, OSError(f"cannot reach me:SECRET-two@{site}"), None)
    said += "".join(capfd.readouterr())
    assert "data.val: a saved config has (hidden)" in said
    assert "OSError: cannot reach (hidden)@" in said
    assert not re.search("SECRET|\x1b", said)
    assert not [file for file in Path("run").rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


def test_a_checkpoint_that_holds_a_secret_resumes(train):
    train("run.steps=1")
    origin = f"file://{Path('run').rename('token=opensesame').absolute()}/checkpoints/step_000001"
    command = [f"run.start_from={origin}"]
    train(*command, "run.steps=1")
    file = Path("run/checkpoints/step_000001/state.json")
    assert "opensesame" not in file.read_text()
    state = json.loads(file.read_text())
    state["config"]["run"]["start_from"] = origin  # as released versions wrote it
    file.write_text(json.dumps(state))
    assert [step["step"] for step in train(*command, "run.steps=2")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "role"), [("sft", "actor"), ("dpo", "actor"), ("reward_model", "reward_model")]
)
def test_a_run_on_examples_is_reported(fit, app, name, role):
    answers = {"completion": "c"} if name == "sft" else {"chosen": "c", "rejected": "dd"}
    steps = fit(name, [{"prompt": "e" * count} | answers for count in (1, 2)], "run.steps=2")
    (run,) = (file.parent for file in Path().glob("*/metrics.jsonl"))
    app("report").main([str(run)])
    (read,) = data_of(run / "report.html")
    losses = [step[f"{role}/loss"] for step in steps if step["step"]]
    assert read["curves"][f"{role}/loss"]["y"] == pytest.approx(losses, rel=1e-4)
    assert read["seconds"]["step"] > 0
    assert read["transcripts"] == read["findings"] == []


def test_distillation_without_a_reward_is_reported_with_none(app, task):
    given = [word for word in task if not word.startswith("reward.")]
    app("distill").main([*given, f"teacher.path={tiny_models.folder()}", "run.steps=5"])
    app("report").main(["run"])
    (read,) = data_of("run/report.html")
    assert len(read["curves"]["actor/teacher_kl"]["y"]) == 5
    assert "training/zero_variance_groups" not in read["curves"]
    assert "No reward variance" not in [finding["title"] for finding in read["findings"]]
    sample = read["transcripts"][0]["groups"][0]["samples"][0]
    assert sample["reward"] is None
    assert [span["trained"] for span in sample["rows"][0]["spans"]] == [True]


def test_a_tracker_that_is_not_installed_is_refused_at_the_start(train, ppo, task, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"tracking.to: wandb is not installed.*treadle\[wandb\]"):
        train("tracking.to=[tensorboard, wandb]")
    assert not Path("run").exists()
    with pytest.raises(UserError, match=r"tracking\.to: .*'mlflow', not 'neptune'"):
        load_config(ppo.Config, None, [*task, "tracking.to=neptune"])


def test_the_command_reports_on_a_released_run_without_importing_torch(tmp_path):
    with tarfile.open(HERE / "released/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    command = [sys.executable, "-P", "-X", "importtime", (HERE.parent / "apps/report.py").absolute()]
    run = functools.partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = run([*command, "run"], env=env, check=True)
    assert not re.search(r"\| +(torch|numpy|transformers)$", done.stderr, re.MULTILINE)
    (read,) = data_of(tmp_path / "run/report.html")
    rewards = [line["critic/score/mean"] for line in lines(tmp_path / "run/metrics.jsonl")]
    assert read["curves"]["critic/score/mean"]["y"] == pytest.approx(rewards, rel=1e-4)
    assert [shown["total"] for shown in read["transcripts"]] == [2, 2]
    refused = run([*command, "nowhere"], env=env, check=False)
    assert refused.returncode == 2
    assert "is not a run's folder" in refused.stderr
