"""Installs a hash lock into a virtual environment, in a cache that every clone shares.

Bazel runs this with the machine's own Python, so it uses only the standard library. It prints the
environment's folder, the headers of its Python and the names of its distributions, as JSON.
"""

import argparse
import dataclasses
import fcntl
import hashlib
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path

COMPLETE = ".complete"


class InstallError(Exception):
    """The environment cannot be made; the message says why."""


class NotOnOffer(InstallError):
    """No index that pip knows has one of the locked versions."""


@dataclasses.dataclass(frozen=True)
class Pin:
    name: str
    requirement: str  # with its markers and hashes, as pip reads it
    needed_by: frozenset[str]  # other pins, or the input files that ask for it


def read_lock(text: str) -> list[Pin]:
    """Reads the output of `uv pip compile --generate-hashes --annotation-style line`."""
    pins = []
    for entry in re.split(r"(?m)^(?=\w)", text):
        if name := re.match(r"[\w.-]+", entry):
            requirement = re.sub(r"(?m)^\s*#.*", "", entry).strip()
            via = re.search(r"# via (.*)", entry)
            pins.append(Pin(name[0], requirement, frozenset(via[1].split(", ") if via else ())))
    return pins


def select(pins: list[Pin], only: Collection[str], cpu_torch: Pin | None = None) -> list[Pin]:
    """The pins named in `only`, or all that the lock's inputs ask for, with what they need.

    `cpu_torch` takes the place of the lock's torch, and leaves out what only CUDA needs.
    """
    names = {pin.name for pin in pins}
    if unknown := sorted(set(only) - names):
        raise InstallError(f"The lock has no {', '.join(unknown)}.")
    wanted = set(only) or {pin.name for pin in pins if not pin.needed_by or pin.needed_by - names}
    if cpu_torch:
        pins = [cpu_torch if pin.name == "torch" else _without_cuda_use(pin) for pin in pins]
    while more := {pin.name for pin in pins if pin.needed_by & wanted} - wanted:
        wanted |= more
    return [pin for pin in pins if pin.name in wanted]


def _without_cuda_use(pin: Pin) -> Pin:
    if pin.name.startswith(("cuda-", "nvidia-", "triton")):
        return dataclasses.replace(pin, needed_by=pin.needed_by - {"torch"})
    return pin


def cpu_build(pins: list[Pin], text: str) -> Pin:
    """The pin of torch in `text`, standing where torch stands in the lock."""
    (cpu,) = read_lock(text)
    needed_by = frozenset().union(*(pin.needed_by for pin in pins if pin.name == "torch"))
    return dataclasses.replace(cpu, needed_by=needed_by)


def install(pins: list[Pin], cache: Path) -> Path:
    """The environment that holds exactly these pins, made now if it is not in the cache."""
    # With ==, pip would prefer a local version such as +cpu, and then refuse its hash. torch goes
    # first, so that pip finds out at once when its build is not on offer.
    ordered = sorted(pins, key=lambda pin: pin.name != "torch")
    requirements = "".join(re.sub(r"^torch==", "torch===", pin.requirement) + "\n" for pin in ordered)
    identity = f"{sys.version}\n{sys.base_prefix}\n{platform.machine()}\n{requirements}"
    folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if (folder / COMPLETE).exists():
        return folder

    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / COMPLETE).exists():
            # A virtual environment cannot be moved, so it is made in place and marked when whole.
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _fill(folder, requirements, lock.fileno())
            except InstallError:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / COMPLETE).touch()
    return folder


def _fill(folder: Path, requirements: str, lock: int) -> None:
    def run(python: Path | str, *args: Path | str, check: bool = True) -> None:
        # The child holds the lock too, in case it outlives this process.
        result = subprocess.run(
            [python, "-I", "-m", *args], capture_output=True, text=True, pass_fds=[lock], check=False
        )
        if check and result.returncode:
            error = NotOnOffer if "No matching distribution" in result.stderr else InstallError
            raise error(f"{args[0]} failed:\n{result.stderr or result.stdout}")

    run(sys.executable, "venv", folder)
    python, listing = folder / "bin/python", folder / "requirements.txt"
    listing.write_text(requirements)
    # pip, because it honours the machine's own index, certificate and find-links settings.
    flags = ["--no-deps", "--require-hashes", "--only-binary=:all:", "--no-compile"]
    flags.append("--no-binary=cellpylib,pycosat,zss")  # reasoning-gym needs them, and they have no wheels
    run(python, "pip", "install", *flags, "-r", listing)
    # Tests cannot write bytecode from their sandbox. Some wheels hold files that do not compile.
    run(python, "compileall", "-qq", "-j0", folder / "lib", check=False)


def provide(
    lock: str, cache: Path, only: Collection[str] = (), cpu_torch: str | None = None, torch: str = "auto"
) -> tuple[Path, list[Pin]]:
    """Installs `lock`, with the build of torch that `torch` asks for: cpu, cuda or auto."""
    pins = read_lock(lock)
    if cpu_torch and torch != "cuda":
        chosen = select(pins, only, cpu_build(pins, cpu_torch))
        try:
            return install(chosen, cache), chosen
        except NotOnOffer as error:
            if torch == "cpu" or "found for torch=" not in str(error):
                raise
    chosen = select(pins, only)
    return install(chosen, cache), chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lock", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--cpu-torch", type=Path)
    parser.add_argument("--torch", choices=["auto", "cpu", "cuda"], default="auto")
    args = parser.parse_args()
    cpu_torch = args.cpu_torch and args.cpu_torch.read_text()
    try:
        folder, pins = provide(args.lock.read_text(), args.cache, args.only, cpu_torch, args.torch)
    except InstallError as error:
        sys.exit(str(error))
    description = {
        "folder": str(folder),
        "marker": str(folder / COMPLETE),
        "site_packages": sysconfig.get_path("purelib", "venv", {"base": str(folder)}),
        "headers": sysconfig.get_path("include"),
        "names": sorted({pin.name for pin in pins}),
    }
    print(json.dumps(description))


if __name__ == "__main__":
    main()
