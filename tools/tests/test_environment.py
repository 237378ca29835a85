"""The installer, with real pip and a folder of tiny wheels in place of an index."""

import hashlib
import os
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import environment
import pytest

THIRD_PARTY = Path(__file__).absolute().parents[2] / "third_party/python"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Offers a wheel to pip, and returns its entry for a lock."""
    index = tmp_path / "index"
    index.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))

    def publish(name: str, version: str, via: str = "-r requirements.in") -> str:
        path, info = index / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name}.py", f"print('{version}')\n")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        return f"{name}=={version} \\\n    --hash=sha256:{checksum}\n    # via {via}\n"

    return publish


def version_in(folder: Path, module: str) -> str:
    return subprocess.check_output([folder / "bin/python", "-I", "-c", f"import {module}"], text=True).strip()


def locked_names(only: list[str], *, cpu: bool) -> set[str]:
    pins = environment.read_lock((THIRD_PARTY / "requirements.txt").read_text())
    torch = environment.cpu_build(pins, (THIRD_PARTY / "torch-cpu.txt").read_text()) if cpu else None
    return {pin.name for pin in environment.select(pins, only, torch)}


def test_torch_alone_brings_neither_transformers_nor_cuda():
    needs = {"filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"}
    assert locked_names(["torch"], cpu=True) == {"torch", "markupsafe", "mpmath"} | needs


def test_the_cpu_build_leaves_out_cuda_and_nothing_else():
    everything = {pin.name for pin in environment.read_lock((THIRD_PARTY / "requirements.txt").read_text())}
    assert locked_names([], cpu=False) == everything
    assert locked_names([], cpu=True) == {n for n in everything if not n.startswith(("cuda-", "nvidia-"))}


def test_asking_for_what_is_not_locked_is_an_error():
    with pytest.raises(environment.InstallError, match="has no troch"):
        locked_names(["troch"], cpu=True)


def test_concurrent_installs_share_one_environment_that_is_then_reused(tmp_path, publish):
    lock = publish("alpha", "1.0")
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: environment.provide(lock, tmp_path / "cache")[0], range(3)))
    assert version_in(folder, "alpha") == "1.0"

    next((tmp_path / "index").iterdir()).unlink()
    assert environment.provide(lock, tmp_path / "cache")[0] == folder


def test_an_interrupted_install_is_made_again(tmp_path, publish):
    lock = publish("alpha", "1.0")
    folder, _ = environment.provide(lock, tmp_path / "cache")
    (folder / environment.COMPLETE).unlink()
    next(folder.glob("lib/*/site-packages/alpha.py")).unlink()

    assert environment.provide(lock, tmp_path / "cache")[0] == folder
    assert version_in(folder, "alpha") == "1.0"


def test_a_wheel_with_another_hash_is_refused(tmp_path, publish):
    lock = publish("alpha", "1.0")
    with zipfile.ZipFile(next((tmp_path / "index").iterdir()), "a") as wheel:
        wheel.writestr("extra.py", "")
    with pytest.raises(environment.InstallError, match="HASHES"):
        environment.provide(lock, tmp_path / "cache")
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


@pytest.mark.parametrize(("asked", "version"), [("auto", "2.0+cpu"), ("cuda", "2.0")])
def test_the_build_of_torch_is_the_one_asked_for(tmp_path, publish, asked, version):
    lock, cpu = publish("torch", "2.0"), publish("torch", "2.0+cpu")
    folder, _ = environment.provide(lock, tmp_path / "cache", cpu_torch=cpu, torch=asked)
    assert version_in(folder, "torch") == version


def test_without_a_cpu_build_on_offer_only_auto_falls_back(tmp_path, publish):
    lock, cpu = publish("torch", "2.0"), publish("torch", "2.0+cpu")
    next((tmp_path / "index").glob("*+cpu*")).unlink()
    with pytest.raises(environment.NotOnOffer):
        environment.provide(lock, tmp_path / "cache", cpu_torch=cpu, torch="cpu")
    folder, _ = environment.provide(lock, tmp_path / "cache", cpu_torch=cpu, torch="auto")
    assert version_in(folder, "torch") == "2.0"
