"""Gathers the packages and the apps into one wheel. pyproject.toml has everything else."""

import runpy
from pathlib import Path

from setuptools import find_namespace_packages, setup

FOLDERS = {f"treadle.{folder.name}": folder for folder in sorted(Path("packages").glob("*/src/treadle/*"))}
FOLDERS["treadle.apps"] = Path("apps")

packages = list(FOLDERS)
for package, folder in FOLDERS.items():
    packages += [f"{package}.{inner}" for inner in find_namespace_packages(folder)]

setup(
    packages=packages,
    package_dir={package: str(folder) for package, folder in FOLDERS.items()},
    package_data={"": ["*"]},
    exclude_package_data={"": ["*.so", "BUILD.bazel"]},
    ext_modules=runpy.run_path("packages/kernels/setup.py")["extensions"](Path("packages/kernels/csrc")),
)
