"""An app as one call."""

import asyncio
import datetime
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.protocol import UserError
from treadle.trainer import Stopped, load_config
from treadle.trainer.values import config_of

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/python.md"
LEAST = {"model": "org/name", "data": "org/rows", "reward": "gsm8k", "rollout.backend": "native"}


def test_the_page_s_example_runs_as_a_script_with_no_guard(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_models.folder())
    (tmp_path / "path/treadle").mkdir(parents=True)
    (tmp_path / "path/treadle/apps").symlink_to(ROOT / "apps")  # where a wheel has them
    (tmp_path / "example.py").write_text(f"import sys\nsys.path[:0] = {['path', *sys.path]!r}\n{code}")
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    model, scores = printed.splitlines()[-1].split(" ", 1)
    assert len(scores.split(",")) == 10
    assert tiny_models.plain(model).config.model_type == "llama"


def test_in_a_running_loop_a_lambda_trains_as_the_same_reward_does_from_a_file(ppo, task, train):
    letters = "aeiou"

    async def cell():
        return ppo.run(
            *task, reward=lambda solution_str: sum(map(solution_str.count, letters)) / 8, run="cell"
        )

    result, expected = asyncio.run(cell()), train()
    assert (result.dir, result.model) == (Path("cell").absolute(), Path("cell/model").absolute())
    for name in ("step", "critic/score/mean", "actor/grad_norm"):
        assert [step[name] for step in result.metrics] == [step[name] for step in expected]


def test_an_interrupted_cell_saves_and_resumes(ppo, task):
    in_cell = threading.Event()

    def advantage(scores):
        if in_cell.is_set():
            in_cell.clear()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return scores

    def call(steps):
        return ppo.run(*task, algorithm={"advantage": advantage}, run={"steps": steps})

    async def cell():
        in_cell.set()
        return call(50)

    call(1)
    before, loop = signal.signal(signal.SIGINT, signal.default_int_handler), asyncio.new_event_loop()
    try:
        with pytest.raises(Stopped, match="SIGINT"):
            loop.run_until_complete(cell())
    finally:
        loop.close()
        signal.signal(signal.SIGINT, before)
    done = len(Path("run/metrics.jsonl").read_text().splitlines())
    assert 1 < done < 50
    assert Path(f"run/checkpoints/step_{done:06}").is_dir()
    assert [step["step"] for step in call(done + 1).metrics] == [*range(1, done + 2)]


def test_a_run_whose_options_are_objects_is_saved(ppo, task):
    def reward(solution_str, letters, scale, day):
        return scale[0] * len(letters & set(solution_str)) + day.day

    options = {"letters": set("aeiou"), "scale": np.ones(2), "day": datetime.date(2020, 1, 2)}
    result = ppo.run(*task, reward={"function": reward, "options": options}, run={"steps": 1})
    state = json.loads((result.dir / "checkpoints/step_000001/state.json").read_text())
    saved = {"letters": "<set from Python>", "scale": "<ndarray from Python>", "day": "2020-01-02"}
    assert state["config"]["reward"]["options"] == saved
    assert result.metrics[-1]["critic/score/mean"] >= 2


def test_an_error_holds_no_secret(ppo, task):
    with pytest.raises(UserError, match=r"nowhere://\(hidden\)@") as caught:
        ppo.run(*task, data="nowhere://me:opensesame@files.test/a.txt")
    assert "opensesame" not in str(caught.value)


def test_every_way_to_give_a_key_makes_the_command_line_s_config(ppo, tmp_path):
    (file := tmp_path / "run.yaml").write_text("actor: {lr: 1, epochs: 2}")
    settings = [
        LEAST,
        "rollout.n=3",
        {
            "actor": {"lr": np.float64(1e-5), "betas": (0.5, 0.6)},
            "algorithm": {"loss_options.clip_high": 0.3},
        },
        {"run": Path("out")},
    ]
    line = (
        "model.path=org/name data.train=org/rows reward.function=gsm8k rollout.backend=native rollout.n=3 "
        "actor.lr=1e-5 actor.betas=[0.5,0.6] algorithm.loss_options.clip_high=0.3 run.dir=out"
    )
    assert config_of(ppo.Config, file, settings) == load_config(ppo.Config, file, line.split())


def test_objects_arrive_as_they_are(ppo):
    def loss(logp, *, scale):
        return -scale * logp

    table = {1, 2}
    reward = {
        "function": ["auto", len],
        "weights": [1, 2],
        "routes": {"a*": abs},
        "options": {"table": table},
    }
    algorithm = {"loss": loss, "loss_options": {"scale": 2}}
    config = config_of(ppo.Config, None, [LEAST, {"reward": reward, "algorithm": algorithm}])
    assert (config.reward.function, config.reward.routes) == (("auto", len), {"a*": abs})
    assert config.reward.options["table"] is table
    assert config.algorithm.loss is loss


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.text(min_size=1) | st.sampled_from(["null", "007", "1e3", "[a", "a...", "word " * 50, "\n\n"]))
def test_text_stays_text(ppo, text):
    config = config_of(ppo.Config, None, [LEAST, {"data.prompt_key": text, "rollout.stop": [text]}])
    assert (config.data.prompt_key, config.rollout.stop) == (text, (text,))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"actor": {"lrr": 1}}, "actor.lrr: unknown key. Did you mean actor.lr?"),
        ({"acter": {"lr": 1}}, "acter.lr: unknown key"),
        ({"lr": 1e-5}, "lr: unknown key. Did you mean actor.lr"),
        ({"rollout": {"n": 0}}, "rollout.n: the value should be greater"),
        ({"rollout": {"n": True}}, "rollout.n: "),
        ({"critic": {"lr": 0.1}}, "critic.lr: this has no effect"),
        ({"model": object()}, "model.path: this takes no object. A hub id or a folder."),
        ({"data": {"system_prompt": ["a"]}}, "data.system_prompt: the value should be a valid string"),
        ({"data": np.zeros(2)}, "data.train: this takes no ndarray"),
        ({"reward": {1}}, "reward.function: this takes no set"),
    ],
)
def test_a_fault_has_the_command_line_s_message(ppo, sections, message):
    with pytest.raises(UserError, match=re.escape(message)):
        ppo.run(LEAST, **sections)
