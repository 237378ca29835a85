from pathlib import Path

import pytest

from treadle.protocol import UserError
from treadle.trainer import Config, load_config
from treadle.trainer.config import as_yaml

BASE = """
model: {path: org/name}
data: {train: train.jsonl}
reward: {function: "score.py:f"}
rollout: {backend: native}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("configs", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def load(*overrides, text=BASE):
        file = tmp_path / "configs/run.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(Config, Path("../configs/run.yaml"), overrides)

    return load


def test_paths_start_at_the_file_or_where_the_user_stands(load, tmp_path):
    config = load(text=BASE + "run: {dir: out}")
    assert config.model.path == "org/name"
    assert config.data.train == str(tmp_path / "configs/train.jsonl")
    assert config.reward.function == f"{tmp_path}/configs/score.py:f"
    assert config.run.dir == tmp_path / "configs/out"

    (tmp_path / "here/local").mkdir()
    config = load(
        "model.path=local", "data.train=[a.csv, org/set]", "reward.function=pkg.mod:f", "run.dir=007"
    )
    assert config.model.path == str(tmp_path / "here/local")
    assert config.data.train == (str(tmp_path / "here/a.csv"), "org/set")
    assert config.reward.function == "pkg.mod:f"
    assert config.run.dir == tmp_path / "here/007"


def test_values_are_read_as_their_keys_mean_them(load):
    config = load(
        "data.prompt_key=no",
        "data.chat_template={{ messages[0].content }}",
        "data.chat_template_kwargs.enable_thinking=false",
        "model.overrides.rope_parameters.rope_theta=1e6",
        "rollout.stop=</answer>",
        "rollout.top_k=null",
        "reward.timeout=1e-1",
    )
    assert config.data.prompt_key == "no"
    assert config.data.chat_template == "{{ messages[0].content }}"
    assert config.data.chat_template_kwargs == {"enable_thinking": False}
    assert config.model.overrides == {"rope_parameters": {"rope_theta": 1e6}}
    assert (config.rollout.stop, config.rollout.top_k, config.reward.timeout) == (("</answer>",), None, 0.1)


def test_a_printed_config_reads_back_the_same(load):
    config = load(
        "rollout.stop=['\n\n', 'é', '1e3']",
        "data.val=v.jsonl",
        "validation.max_tokens=3",
        "model.overrides.a=1",
    )
    assert load(text=as_yaml(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=BASE.replace("\n", "\r\n").encode(encoding)) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.temprature=1", "rollout.temprature: unknown key. Did you mean rollout.temperature?"),
        ("run.timeout=1", "Did you mean .*reward.timeout"),
        ("rolout.n=1", "rolout.n: unknown key"),
        ("rollout.n.deep=1", "rollout.n.deep: unknown key"),
        ("rollout=3", "rollout: this is a section"),
        ("rollout.n", "key=value"),
        ("rollout.n=many", "rollout.n: .*integer.*'many'"),
        ("rollout.n=true", "rollout.n: .*integer"),
        ("rollout.n=0", "rollout.n: .*greater than or equal to 1"),
        ("rollout.top_k=-1", "rollout.top_k: "),
        ("rollout.top_p=1.5", "rollout.top_p: "),
        ("rollout.temperature=.nan", "rollout.temperature: "),
        ("reward.timeout=.inf", "reward.timeout: "),
        ("rollout.temperature=0", "^rollout.temperature: greedy"),
        ("rollout.backend=other", "rollout.backend: .*'native'"),
        ("rollout.stop=['']", "rollout: stop must be"),
        ("rollout.stop=[a", "rollout.stop: cannot read"),
        ("data.train=[]", "data.train: "),
        ("validation.n=2", "validation.n: this has no effect without data.val"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE.replace("backend: native", "n: 2"), "rollout.backend: this key is required. Set it to native"),
        (BASE.replace("rollout: {backend: native}", ""), "rollout.backend: this key is required"),
        (BASE + "run: {setps: 3}", "run.setps: unknown key. Did you mean run.steps?"),
        (BASE + "trainer: {steps: 3}", "trainer.*: unknown key"),
        (BASE + "rollout: {n: 3}", "(?s)rollout is there twice.*line 6"),
        (BASE + "run:\n\tsteps: 3", "(?s)run.yaml is not valid YAML.*line 7"),
        ("- a\n- b", "must hold sections"),
        (b"model: \xff", "not valid YAML"),
    ],
)
def test_a_bad_file_is_explained(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)
