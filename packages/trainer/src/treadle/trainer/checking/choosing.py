"""Works out which app a config is for."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.trainer.config import ChatOptions, load_config
from treadle.trainer.config.reading import read_file
from treadle.trainer.data.files import read_rows


def choose_app(argv: Sequence[str], schema_of: Callable[[str], Any]) -> str:
    """The first that its sections suggest and that takes all its keys. The app itself reports any fault."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--config", type=Path, nargs="?")
    arguments, rest = parser.parse_known_args(argv)
    overrides = [word for word in rest if not word.startswith("-")]
    keys = {override.partition("=")[0] for override in overrides}
    with contextlib.suppress(UserError):
        for name, value in (read_file(arguments.config) if arguments.config else {}).items():
            keys |= {f"{name}.{key}" for key in value} if isinstance(value, dict) else {str(name)}
    apps = ["ppo"] if "--verl" in rest else _suggested(keys | {key.partition(".")[0] for key in keys})
    for app in apps if len(apps) > 1 else ():
        with contextlib.suppress(UserError):
            data = load_config(schema_of(app), arguments.config, overrides).data
            if not (isinstance(data, ChatOptions) and _holds_pairs(data)):
                return app
    return apps[0]


def _suggested(names: set[str]) -> list[str]:
    if names & {"teacher", "distill"}:
        return ["distill"]
    if "preference" in names or names & {"data.chosen_key", "data.rejected_key"}:
        return ["dpo", "reward_model"]
    if "eval" in names or ("data.val" in names and "data.train" not in names):
        return ["generate" if "model" in names and not names & {"eval", "reward"} else "eval"]
    if "generate" in names:
        return ["generate"]
    if names & {"rollout", "reward", "agent", "algorithm", "critic"} or "data" not in names:
        return ["ppo"]
    return ["sft", "dpo"]


def _holds_pairs(data: ChatOptions) -> bool:
    _, row = next(read_rows(data.sources("train")[0], "train"), ("", {}))
    return not data.answer_key and {"chosen", "rejected"} <= row.keys()
