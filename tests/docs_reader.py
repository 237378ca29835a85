"""Follows the fenced blocks of a page in this process, with a tiny model and small data put in.

A command of treadle's runs unless its config needs what a test lacks, and then the config is checked.
"""

import ast
import contextlib
import importlib
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import tiny_models
import torch
import yaml

from treadle import kernels

ROOT = Path(__file__).absolute().parent.parent
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
HUB_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-[\w-]+|Qwen/Qwen3-[\w.-]+|\bMODEL\b")

# What a block of YAML is added to, and what FILE stands for.
CONFIG = {
    "model": {"path": "./tiny"},
    "data": {"train": "train.jsonl"},
    "reward": {"function": "last_number"},
    "rollout": {"backend": "native", "n": 2},
    "run": {"prompts_per_step": 2},
}
VERL_LINE = (
    "algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=train.parquet "
    "data.train_batch_size=2 data.max_prompt_length=64 actor_rollout_ref.model.path=./tiny "
    "actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.rollout.name=vllm "
    "actor_rollout_ref.rollout.n=2 trainer.logger=console"
)
PLACEHOLDERS = {
    "[APP]": "ppo",
    "[key=value ...]": "rollout.n=3",
    "[--config FILE]": "--config FILE",
    "[--print-config]": "--print-config",
    "--verl ...": f"--verl {VERL_LINE}",
    "FILE": "config.yaml",
    "HOST:": "127.0.0.1:",
}
# For a block that only defines something, the keys that train with it.
USES = {
    "compute_score": "reward.function={}",
    "reward": "reward.function={} data.system_prompt=add",
    "Grader": "reward.function={} reward.options.path=tiny",
    "curious": "algorithm.loss={} algorithm.loss_options.bonus=0.2",
    "search": "agent.tools={} agent.call_format=llama data.chat_template=examples/calculator/template.jinja",
    "Guess": "agent.environment={} agent.max_turns=2",
    "run": "agent.function={}",
    "Repair": "agent.environment={}",
}
# The user's own code, which such blocks take for granted.
GRANTED = """
import types

def load(path, device):
    return types.SimpleNamespace(grade=lambda texts: list(map(len, texts)))

def my_agent(client, messages):
    return client.chat.completions.create(model="any", messages=messages).choices[0].message.content
"""
# Others' programs, of which only the shell's syntax is checked.
OUTSIDE = (
    "./bazel run //tools:python -- -m uv",
    "export",
    "git clone",
    "python -m venv",
    ". .venv/",
    "python -m verl.",
    "vllm serve",
    "sglang serve",
)


def furnish():
    """Writes the files that the docs name without showing them, and the repository's configs and examples."""
    for name in ("tiny", "math-teacher", "code-teacher"):
        Path(name).symlink_to(tiny_models.folder())
    for source in [*ROOT.glob("configs/**/*.*"), *ROOT.glob("examples/*/*.*")]:
        text = source.read_text()
        text = "".join(text.splitlines(keepends=True)[:8]) if source.suffix == ".jsonl" else text
        (copy := source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(with_tiny_model(text))

    sums = [(f"{i}+1=", str(i + 1)) for i in range(4)]
    rows = [{"prompt": q, "question": q, "answer": a, "solution": a} for q, a in sums]
    files = dict.fromkeys(["val", "test", "prompts", "held_out", "math", "code"], rows) | {
        "train": [row | {"data_source": "openai/gsm8k"} for row in rows],
        "chats": [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in sums
        ],
        "pairs": [{"prompt": q, "chosen": a, "rejected": "no"} for q, a in sums],
    }
    for name, lines in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    table = pyarrow.Table.from_pylist(files["train"])
    for name in ("train", "maths"):
        pyarrow.parquet.write_table(table, f"{name}.parquet")
    pyarrow.csv.write_csv(table, "puzzles.csv")
    for file, name in (("score", "compute_score"), ("style", "brevity"), ("puzzles", "check")):
        Path(f"{file}.py").write_text(f"def {name}(solution_str):\n    return -len(solution_str)\n")
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG))


def with_tiny_model(text):
    return HUB_MODEL.sub(tiny_models.folder(), text)


def given_names():
    """Those that the example of the output head takes for granted."""
    return {name: getattr(kernels, name) for name in ("Head", "token_stats", "head_loss")} | {
        "model": types.SimpleNamespace(lm_head=torch.nn.Linear(8, 11)),
        "hidden": torch.randn(5, 8, requires_grad=True),
        "ids": torch.arange(5),
        "advantage": torch.ones(5),
        "offsets": [0, 2, 5],
    }


def needs_more(config):
    """Whether it needs a cluster, a server, a download or the sandbox."""

    def value(key, default=None):
        section, name = key.split(".")
        return config.get(section, {}).get(name, default)

    models = [path for key in ("model.path", "teacher.path", "classifier.path") if (path := value(key))]
    return (
        value("cluster.kind") == "ray"
        or value("rollout.backend", "native") != "native"
        or any(value(key) for key in ("tracking.to", "judge.url", "agent.mcp"))
        or not all(Path(path).is_absolute() for path in models)
    )


def call(*words):
    """What `treadle WORDS` prints."""
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", ["treadle", *words]), contextlib.redirect_stdout(printed):
        try:
            importlib.import_module("treadle.apps.cli").main()
        except SystemExit as end:
            if end.code:
                raise AssertionError(f"status {end.code} from treadle {shlex.join(words)}") from None
    return printed.getvalue()


def treadle(app, *words, sandboxed=False):
    if app == "report" or {"--help", "--print-config"} & {*words}:
        return call(app, *words)
    config = yaml.safe_load(call(app, *words, "--print-config"))
    if sandboxed or needs_more(config):
        return ""
    trains = "actor" in config
    small = ["run.steps=1"] * trains + ["rollout.max_tokens=8"] * ("rollout" in config)
    printed = call(app, *words, *small)
    if trains and app != "check":
        last = json.loads(Path(config["run"]["dir"], "metrics.jsonl").read_text().splitlines()[-1])
        assert last["step"] == 1
        assert not last.get("reward/failures"), "the run has failures"
    return printed


def check_flags(script, words):
    """Of a script that takes minutes, a download or a GPU."""
    source = (ROOT / script).read_text()
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        assert f'"{flag}"' in source, f"{script} has no {flag}"


def check_install(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for word in words:
        if named := re.fullmatch(r"(?:\.|treadle)\[(.*)\]", word):
            assert {*named[1].split(",")} <= {*extras}, f"{word} names an extra that treadle lacks"
        if "packages/" in word:
            assert (ROOT / word / "README.md").exists(), word


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            if words := shlex.split(command, comments=True):
                yield words[1:] if re.fullmatch(r"[A-Z_]+=.*", words[0]) else words


class Reader:
    def __init__(self):
        self._runs = 0

    def follow(self, page):
        blocks = FENCE.findall(page)
        assert 2 * len(blocks) == page.count("```"), "a fence is not closed"
        for language, block in blocks:
            block = with_tiny_model(block)
            if named := re.match(r"# (\w+\.(?:py|yaml))\n", block):
                is_used = any(named[1] in other.removeprefix(named[0]) for _, other in blocks)
                assert is_used, f"no block uses {named[1]}"
                Path(named[1]).write_text(block)
            elif language in ("sh", "yaml", "python", "json", "starlark"):
                getattr(self, f"_{language}")(block)
            else:
                raise AssertionError(f"the language of this block is not known:\n{block}")

    def _new_run(self):
        self._runs += 1
        return f"run.dir=runs/block_{self._runs}"

    def _json(self, block):
        json.loads(block)

    def _starlark(self, block):
        ast.parse(block)  # its syntax is a part of Python's

    def _yaml(self, block):
        given = yaml.safe_load(block)
        sandboxed = "sandbox" in given
        whole = {name: CONFIG.get(name, {}) | given.get(name, {}) for name in CONFIG | given}
        Path("block.yaml").write_text(yaml.safe_dump(whole))
        words = ["--config=block.yaml", self._new_run(), *["agent.tools=python"] * sandboxed]
        if "teacher" in given:
            treadle("distill", *words, "data.train=[train.jsonl,math.jsonl,code.jsonl]")
        else:
            treadle("ppo", *words, sandboxed=sandboxed)

    def _python(self, block):
        body = ast.parse(block).body
        exec(block, {"__name__": "__main__"} | (given_names() if "lm_head" in block else {}))
        if isinstance(body[-1], ast.FunctionDef | ast.ClassDef):
            name = body[-1].name
            assert name in USES, f"USES does not say how to train with {name}"
            Path(file := f"{name}_block.py").write_text(GRANTED + block)
            words = ["--config=config.yaml", self._new_run(), *USES[name].format(f"{file}:{name}").split()]
            treadle("ppo", *words, sandboxed="workspace" in block)

    def _sh(self, block):
        for placeholder, value in PLACEHOLDERS.items():
            block = block.replace(placeholder, value)
        subprocess.run(["bash", "-n"], input=block, text=True, check=True)
        for code in re.findall(r"python -c '(.*?)'", block):
            exec(code, {})
        for words in commands(block):
            self._command(words)

    def _command(self, words):
        match words:
            case ["treadle", *rest, ">", file]:
                Path(file).write_text(treadle(*rest))
            case ["treadle", *rest]:
                treadle(*rest)
            case ["./bazel", "run", target, "--", *rest] if target.startswith("//apps:"):
                treadle(target.removeprefix("//apps:"), *rest)
            case ["./bazel", "run", target, *rest] if target.startswith("//benchmarks:"):
                check_flags(f"{target[2:].replace(':', '/')}.py", rest[1:])
            case ["./bazel", "test", target]:
                assert (ROOT / target[2:].partition(":")[0].removesuffix("...")).is_dir(), target
            case ["python", script, *rest] if script.startswith(("benchmarks/", "examples/gsm8k/")):
                check_flags(script, rest)
            case ["python", script, *rest] if script.endswith(".py"):
                with mock.patch.object(sys, "argv", [script, *rest]):
                    runpy.run_path(script, run_name="__main__")
            case [pip, "install", *rest] if Path(pip).name == "pip":
                check_install(rest)
            case _:
                assert " ".join(words).startswith(OUTSIDE), f"this command is not known: {shlex.join(words)}"
