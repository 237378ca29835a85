"""Installs treadle in each way that a user can. These tests need a package index, so Bazel skips them.

./bazel run //tools:python -- -m pytest tools/check_install.py
"""

import ast
import functools
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import pytest
import tiny_models
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).absolute().parents[1]
BUILDS = {"_avx2", "_avx512"} if platform.machine() == "x86_64" else {"_portable"}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
# They come with an accelerator's build of torch, or with a server's own environment.
BROUGHT_BY_OTHERS = {"sglang", "torch_npu", "triton", "vllm"}

IMPORT_ALL = """
import importlib, pathlib, sys

root = pathlib.Path(importlib.import_module(f"treadle.{sys.argv[1]}").__file__).parent
assert root.is_relative_to(sys.prefix)
for path in root.rglob("*.py"):
    name = ".".join(path.relative_to(root.parents[1]).with_suffix("").parts)
    try:
        importlib.import_module(name.removesuffix(".__init__"))
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in sys.argv[2:] or name.endswith(f"{sys.argv[1]}.__init__"):
            raise
"""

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


def copy_checkout(copy: Path) -> Path:
    """The working tree as a new repository, plus a development build that no install may pick up."""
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
def checkout(tmp_path: Path) -> Path:
    return copy_checkout(tmp_path / "checkout")


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A checkout with the wheel of each package, and that of all, in `dist`. No compiler is there."""
    checkout = copy_checkout(tmp_path_factory.mktemp("built") / "checkout")
    projects = [".", *(f"packages/{name}" for name in PACKAGES)]
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", *projects]
    run(*command, cwd=checkout, CC="no-such-compiler", CXX="no-such-compiler")
    return checkout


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

    listed = run(venv / "bin/treadle", "--help", cwd=tmp_path)
    assert all(app.stem in listed for app in ROOT.glob("apps/*.py") if app.stem != "cli")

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


def test_with_no_compiler_every_wheel_builds_and_holds_its_own_sources(built: Path) -> None:
    def contents(name: str) -> set[str]:
        with zipfile.ZipFile(next(built.glob(f"dist/{name}-*.whl"))) as wheel:
            return {name for name in wheel.namelist() if ".dist-info/" not in name}

    everything = {f"treadle/apps/{path.name}" for path in built.glob("apps/*.py")}
    for name in PACKAGES:
        sources = set(run("git", "ls-files", cwd=built / "packages" / name / "src").splitlines())
        assert contents(f"treadle_{name}") == sources
        everything |= sources
    assert contents("treadle") == everything


def project(package: str) -> dict[str, Any]:
    return tomllib.loads((ROOT / "packages" / package / "pyproject.toml").read_text())["project"]


def needed(lines: Iterable[str], extras: Iterable[str], found: set[tuple[str, ...]]) -> set[str]:
    """The distributions from outside that `lines` require, directly or not."""
    for need in map(Requirement, lines):
        name = canonicalize_name(need.name)
        applies = not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (name, *sorted(need.extras)) not in found:
            found.add((name, *sorted(need.extras)))
            ours = name.startswith("treadle-")
            inner = project(name.removeprefix("treadle-"))["dependencies"] if ours else requires(name)
            needed(inner or [], need.extras, found)
    return {name for name, *_ in found if not name.startswith("treadle-")}


@functools.cache
def providers() -> Mapping[str, list[str]]:
    return {**importlib.metadata.packages_distributions(), "megatron": ["megatron-core"]}


def modules_of(lines: Iterable[str]) -> set[str]:
    names = {canonicalize_name(Requirement(line).name) for line in lines}
    ours = {name.replace("-", ".") for name in names if name.startswith("treadle-")}
    return ours | {
        module for module, found in providers().items() if names & {*map(canonicalize_name, found)}
    }


def optional_modules(package: str) -> set[str]:
    extras = project(package).get("optional-dependencies", {}).values()
    return modules_of(line for extra in extras for line in extra) | BROUGHT_BY_OTHERS


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_installs_and_imports_with_only_what_it_declares(
    package: str, built: Path, tmp_path: Path
) -> None:
    """Its dependencies are linked from this environment, which spares installing torch for each package."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, site = (
        tmp_path / "venv/bin/python",
        Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"})),
    )
    for distribution in map(
        importlib.metadata.distribution, needed(project(package)["dependencies"], (), set())
    ):
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(str(distribution.locate_file(top)))
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", str(python), "install", "--no-index"]
    run(*pip, "--find-links", built / "dist", f"treadle-{package}", cwd=tmp_path, PYTHONPATH="")
    run(python, "-c", IMPORT_ALL, package, *optional_modules(package), cwd=tmp_path, PYTHONPATH="")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_declares_each_import_even_those_inside_functions(package: str) -> None:
    names: set[str] = set()
    for file in (ROOT / "packages" / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {start + alias.name for alias in node.names}
    tops = {".".join(name.split(".")[: 2 if name.startswith("treadle.") else 1]) for name in names}
    declared = modules_of([*project(package)["dependencies"], f"treadle-{package}"]) | optional_modules(
        package
    )
    assert tops - declared - sys.stdlib_module_names - {"treadle"} == set()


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
