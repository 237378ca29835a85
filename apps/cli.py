"""The `treadle` command. It imports an app only to run it, so that `treadle --help` is quick."""

import argparse
import importlib
import sys

APPS = {
    "ppo": "train a language model on a reward, with GRPO or PPO",
    "sft": "train it to imitate chats or answers",
    "dpo": "train it on preferences, with DPO, IPO, SPIN or SPPO",
    "reward_model": "train a classifier that scores responses",
    "distill": "train it on a teacher's probabilities for its own responses",
    "generate": "write its responses to a file",
    "eval": "measure it, or a file of its responses",
    "export": "turn a checkpoint into a Hugging Face folder",
    "check": "check a config and its data, without loading weights",
    "report": "write a page about one run or several",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="treadle", description="Post-training of language models.")
    commands = parser.add_subparsers(dest="app", required=True)
    for name, summary in APPS.items():
        commands.add_parser(name, help=summary)
    app = parser.parse_args(sys.argv[1:2]).app
    importlib.import_module(f"treadle.apps.{app}").main(sys.argv[2:])
