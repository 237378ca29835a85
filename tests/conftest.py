import asyncio
import functools
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import tiny_models

from treadle.trainer import load_config

ROOT = Path(__file__).parent.parent

REWARD = '''
def vowels(solution_str):
    """Something that a random model can learn in a few steps."""
    return {"score": sum(map(solution_str.count, "aeiou")) / 8, "characters": len(solution_str)}
'''


@pytest.fixture(scope="session")
def app():
    """Gives the module of `treadle NAME`."""

    @functools.cache
    def app(name):
        spec = importlib.util.spec_from_file_location(name, ROOT / f"apps/{name}.py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return app


@pytest.fixture(scope="session")
def ppo(app):
    return app("ppo")


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Moves to a folder with data and a reward, and gives the arguments of a small run on them."""
    monkeypatch.chdir(tmp_path)
    for name, count in (("train", 10), ("val", 5)):
        rows = [{"prompt": f"{i}+{count}=" + "?" * (i % 3), "answer": str(i)} for i in range(count)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("score.py").write_text(REWARD)
    return [
        f"model.path={tiny_models.folder(spread=0.02)}",
        "model.dtype=float32",
        "data.train=train.jsonl",
        "reward.function=score.py:vowels",
        "rollout.backend=native",
        "rollout.n=4",
        "rollout.max_tokens=8",
        "actor.lr=1e-2",
        "run.dir=run",
        "run.steps=3",
    ]


@pytest.fixture
def run_app(app):
    """Runs an app that trains in this process, and gives the lines of its metrics."""

    def run_app(name, *overrides, file=None):
        config = load_config(app(name).Config, file, overrides)
        asyncio.run(app(name).train(config))
        return [json.loads(line) for line in (config.run.dir / "metrics.jsonl").read_text().splitlines()]

    return run_app


@pytest.fixture
def train(run_app, task):
    return functools.partial(run_app, "ppo", *task)


@pytest.fixture
def fit(run_app, tmp_path, monkeypatch):
    """Runs an app on rows that have their responses. Unless `val` is given, they are held out too."""
    monkeypatch.chdir(tmp_path)

    def fit(name, rows, *overrides, val=None):
        for split, part in (("train", rows), ("val", val or rows)):
            Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        usual = [f"model.path={tiny_models.folder()}", "model.dtype=float32", "run.dir=run"]
        return run_app(name, *usual, "data.train=train.jsonl", "data.val=val.jsonl", *overrides)

    return fit
