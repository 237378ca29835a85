"""`treadle check`: finds the app that a config is for, and rehearses it."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from treadle import trainer
from treadle.trainer.checking import choose_app, rehearse

APPS = ("ppo", "sft", "dpo", "reward_model", "distill", "generate", "eval")
FOLDER = Path(__file__).absolute().parent


@functools.cache
def load(name: str) -> Any:
    """By its path, since the apps are a package only once they are installed."""
    spec = importlib.util.spec_from_file_location(f"treadle_checked_{name}", FOLDER / f"{name}.py")
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def rehearsed(name: str) -> SimpleNamespace:
    """The app, with the check in place of its work."""

    async def check(config: Any) -> None:
        """Checks every row, tries the reward and estimates memory. It loads no weights, and writes nothing.

        APP is ppo, sft, dpo, reward_model, distill, generate or eval; by default the config's keys tell.
        """
        await rehearse(name, config, getattr(load(name), "train", None))

    return SimpleNamespace(Config=load(name).Config, train=check)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))  # where the user of `bazel run` stands
    name = words.pop(0) if words and words[0] in APPS else choose_app(words, lambda app: load(app).Config)

    app, distills = rehearsed(name), functools.partial(rehearsed, "distill")
    trainer.run_command(
        "check [APP]", app.Config, app.train, words, verl_distills=distills if name == "ppo" else None
    )


if __name__ == "__main__":
    main()
