"""Installs treadle in each way that a user can. These tests need a package index, so Bazel skips them.

./bazel run //tools:python -- -m pytest tools/check_install.py
"""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import tiny_models

ROOT = Path(__file__).absolute().parents[1]
BUILDS = {"_avx2", "_avx512"} if platform.machine() == "x86_64" else {"_portable"}

INSPECT = """
import importlib, json, pathlib, sys, treadle
from treadle.kernels.native import extension

(root,) = map(pathlib.Path, treadle.__path__)
for path in root.rglob("*.py"):
    name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
    try:
        importlib.import_module(name.removesuffix(".__init__"))
    except ModuleNotFoundError as error:
        if error.name not in sys.argv[1:]:
            raise
maps = pathlib.Path("/proc/self/maps").read_text().split() if extension() else []
print(json.dumps({
    "root": str(root),
    "builds": sorted(path.name.split(".")[0] for path in root.rglob("*.so")),
    "openmp": sorted({word for word in maps if "/libgomp" in word}),
}))
"""

CONSUMER = {
    "WORKSPACE": """
local_repository(name = "treadle_repo", path = "{checkout}")
load("@treadle_repo//tools:repositories.bzl", "treadle_repositories")
treadle_repositories(only = ["torch"])
""",
    ".bazelrc": "common --noenable_bzlmod --incompatible_default_to_explicit_init_py",
    "BUILD.bazel": 'py_binary(name = "main", srcs = ["main.py"], deps = ["@treadle_repo//packages/algos"])',
    "main.py": """
import importlib.metadata, treadle.algos
print(*(distribution.name.lower() for distribution in importlib.metadata.distributions()))
""",
}


def run(*command: str | Path, cwd: Path, **env: str) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.fixture
def checkout(tmp_path: Path) -> Path:
    """The working tree as a new repository, plus a development build that no install may pick up."""
    copy = tmp_path / "checkout"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=copy)
    (copy / "packages/kernels/src/treadle/kernels/_stale.so").touch()
    return copy


@pytest.fixture
def venv(tmp_path: Path) -> Iterator[Path]:
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")  # pytest would keep it, and it is large.


@pytest.mark.parametrize("source", [".[ray]", "git+file://{}"], ids=["folder", "git"])
def test_pip_installs_a_command_that_trains(source: str, checkout: Path, venv: Path, tmp_path: Path) -> None:
    constraints = tmp_path / "constraints.txt"
    constraints.write_text(f"torch=={importlib.metadata.version('torch')}\n")
    run(venv / "bin/pip", "install", "--no-compile", "-c", constraints, source.format(checkout), cwd=checkout)
    shutil.rmtree(checkout)

    # Triton comes only with torch's CUDA build, and the others are extras.
    absent = ["triton", "megatron", "mlflow", "tensorboard", "wandb", *["ray"] * ("[ray]" not in source)]
    installed = json.loads(run(venv / "bin/python", "-c", INSPECT, *absent, cwd=tmp_path))
    assert Path(installed["root"]).is_relative_to(venv)
    assert set(installed["builds"]) == BUILDS
    assert len(installed["openmp"]) == 1, "The extension must load, and share torch's thread pool."

    tiny_models.save(tmp_path / "model")
    rows = [{"prompt": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(32)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "score.py").write_text(
        "def compute_score(solution_str):\n    return len(set(solution_str))\n"
    )
    options = (
        "model.path=model data.train=train.jsonl reward.function=score.py:compute_score "
        "rollout.backend=native rollout.max_tokens=8 run.dir=run run.steps=2"
    )
    run(venv / "bin/treadle", "ppo", *options.split(), cwd=tmp_path)
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == [1, 2]
    assert all(step["actor/grad_norm"] > 0 for step in steps)
    assert (tmp_path / "run/model/config.json").exists()


def test_with_no_compiler_every_wheel_builds_and_holds_its_own_sources(
    checkout: Path, tmp_path: Path
) -> None:
    def contents(project: Path) -> set[str]:
        wheels = tmp_path / "wheels" / project.name
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(wheels), "."]
        run(*command, cwd=project, CC="no-such-compiler", CXX="no-such-compiler")
        with zipfile.ZipFile(next(wheels.iterdir())) as wheel:
            return {name for name in wheel.namelist() if ".dist-info/" not in name}

    everything = {f"treadle/apps/{path.name}" for path in checkout.glob("apps/*.py")}
    for project in checkout.glob("packages/*/pyproject.toml"):
        sources = set(run("git", "ls-files", cwd=project.parent / "src").splitlines())
        assert contents(project.parent) == sources
        everything |= sources
    assert contents(checkout) == everything


def test_another_workspace_uses_algos_without_the_other_dependencies(checkout: Path, tmp_path: Path) -> None:
    consumer = tmp_path / "consumer"
    consumer.mkdir()
    for name, text in CONSUMER.items():
        (consumer / name).write_text(text.replace("{checkout}", str(checkout)))
    try:
        installed = set(run(checkout / "bazel", "run", "//:main", cwd=consumer).split())
    finally:
        run(checkout / "bazel", "clean", "--expunge", cwd=consumer)
    assert "torch" in installed
    assert not installed & {"datasets", "pytest", "tensordict", "transformers"}
