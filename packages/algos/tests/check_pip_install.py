"""Installs this package with pip. The build needs a package index, so Bazel skips this file.

./bazel run //tools:python -- -m pytest packages/algos/tests/check_pip_install.py
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).absolute().parents[1]


def test_pip_installs_a_working_package_that_requires_only_torch(tmp_path):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source], check=True
    )
    shutil.rmtree(source)

    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert [re.split(r"\W", requirement)[0] for requirement in installed.requires] == ["torch"]

    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    command = [sys.executable, "-c", example + "print(algos.__file__)"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True
    )
    assert Path(output.strip()).is_relative_to(site)
