"""`./bazel run //tools:python -- ARGS`: the locked environment's Python, run where the user stands."""

import os
import sys

if __name__ == "__main__":
    os.chdir(os.environ.pop("BUILD_WORKING_DIRECTORY"))
    for name in ("PYTHONPATH", "PYTHONSAFEPATH", "PYTHON_RUNFILES", "RUNFILES_DIR", "RUNFILES_MANIFEST_FILE"):
        os.environ.pop(name, None)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
