"""The `treadle` command. It imports an app only to run it, so that `treadle --help` is quick."""

import argparse
import importlib
import sys

APPS = {"ppo": "train a language model on a reward, with GRPO or PPO"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="treadle", description="Post-training of language models.")
    commands = parser.add_subparsers(dest="app", required=True)
    for name, summary in APPS.items():
        commands.add_parser(name, help=summary)
    app = parser.parse_args(sys.argv[1:2]).app
    importlib.import_module(f"treadle.apps.{app}").main(sys.argv[2:])
