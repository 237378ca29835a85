"""treadle's side: its commands, as from a shell."""

import runpy
import shlex
import sys
from pathlib import Path

import sides

APPS = Path(__file__).absolute().parent.parent / "apps"


def command(app: str, words: list[str]) -> None:
    print(f"cd {Path.cwd()} && treadle {app} {shlex.join(words)}", flush=True)
    sys.argv = [str(APPS / f"{app}.py"), *words]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if "--fork" in sys.argv:
        import transformers.modeling_utils  # noqa: F401

        runpy.run_path(str(APPS / "ppo.py"))  # for its imports
    sides.serve(globals())
