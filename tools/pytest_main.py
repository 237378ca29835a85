"""The entry point of every test target: runs pytest on the files that Bazel names."""

import os
import sys

import pytest


def main() -> int:
    scratch = os.environ["TEST_TMPDIR"]
    os.environ["HOME"] = scratch  # Libraries keep caches there, and the real one is read-only.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # For subprocesses; rules_python omits it.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Bazel gives each test one core.
    options = [
        "--config-file=pyproject.toml",
        f"--basetemp={scratch}/pytest",
        f"--junitxml={os.environ['XML_OUTPUT_FILE']}",
        "-pno:cacheprovider",
    ]
    if keyword := os.environ.get("TESTBRIDGE_TEST_ONLY"):  # --test_filter
        options += ["-k", keyword]
    return pytest.main([*options, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
