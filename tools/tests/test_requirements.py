"""The pyproject.toml files and the lock say the same thing."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).absolute().parents[2]
WHEEL = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [tomllib.loads(path.read_text())["project"] for path in ROOT.glob("packages/*/pyproject.toml")]
NEEDS = {Requirement(line) for package in PACKAGES for line in package["dependencies"]}


def locked(name: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "third_party/python" / name).read_text()))


def test_the_root_wheel_needs_what_the_packages_need():
    outside = {need for need in NEEDS if not need.name.startswith("treadle-")}
    assert set(map(Requirement, WHEEL["project"]["dependencies"])) == outside


def test_the_lock_and_the_packages_meet_every_requirement():
    versions = locked("requirements.txt") | {package["name"]: package["version"] for package in PACKAGES}
    for need in NEEDS | set(map(Requirement, WHEEL["dependency-groups"]["dev"])):
        assert versions[canonicalize_name(need.name)] in need.specifier, need


def test_both_builds_of_torch_are_the_same_version():
    assert locked("torch-cpu.txt") == {"torch": locked("requirements.txt")["torch"] + "+cpu"}
