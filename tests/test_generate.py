import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny_models
import tiny_vision
import torch
import transformers

from treadle.protocol import UserError
from treadle.trainer import load_config
from treadle.trainer.cluster import Samplers, Worker
from treadle.trainer.config import describe_keys
from treadle.trainer.generation.journal import open_journal
from treadle.trainer.tasks import as_they_end

ROOT = Path(__file__).absolute().parent.parent
OUTPUT = Path("run/generations.jsonl")
ROWS = [
    {"prompt": f"{i}+{i}=" + "?" * (i % 5), "answer": str(2 * i), "more": {"tags": ["é"] * i}}
    for i in range(9)
]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path=OUTPUT):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def keys(task):
    write("prompts.jsonl", ROWS)
    return [
        *(f"model.path={tiny_models.folder()}", "model.dtype=float32", "data.val=prompts.jsonl"),
        *("rollout.backend=native", "rollout.max_tokens=8", "run.dir=run"),
    ]


@pytest.fixture
def generate(app, keys):
    def generate(*overrides, file=None):
        module = app("generate")
        config = load_config(module.Config, file, [*keys, *overrides])
        asyncio.run(module.generate(config))
        return read(config.output) if config.output.suffix == ".jsonl" else None

    return generate


def greedy_answers(model, rows):
    """By transformers alone."""
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(tiny_models.folder()), []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
                0, inputs["input_ids"].shape[1] :
            ]
        answers.append([tokenizer.decode(ids, skip_special_tokens=True)])
    return answers


@pytest.mark.parametrize("adapted", [False, True])
def test_greedy_responses_are_those_of_transformers_in_input_order(generate, monkeypatch, adapted):
    monkeypatch.delattr(Worker, "add_engine")
    adapter = [f"model.lora_adapter={tiny_models.adapter()}"] * adapted
    rows = generate("rollout.temperature=0", "rollout.max_sequences=2", *adapter)
    plain = greedy_answers(tiny_models.plain(tiny_models.folder()), ROWS)
    with_adapter = greedy_answers(tiny_models.with_adapter("llama", tiny_models.adapter()), ROWS)
    assert plain != with_adapter
    assert [row["responses"] for row in rows] == (with_adapter if adapted else plain)
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    assert "rewards" not in rows[0]


def test_parquet_holds_the_same_as_json_lines_with_the_rewards(generate):
    scored = ["rollout.n=3", "reward.function=score.py:vowels"]
    rows = generate(*scored)
    generate(*scored, "generate.to=out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").to_pylist(maps_as_pydicts="strict") == rows
    for row in rows:
        assert len(set(row["responses"])) == 3
        assert row["rewards"] == [sum(map(text.count, "aeiou")) / 8 for text in row["responses"]]
        assert row["reward_figures"] == [{"characters": len(text)} for text in row["responses"]]
        assert row["data_source"] == "prompts"


def test_a_kill_loses_only_running_prompts_and_the_result_is_an_unbroken_run_s(generate, keys, monkeypatch):
    Path("score.py").write_text(
        "import os, time\ndef hold(ground_truth):\n"
        "    while ground_truth == '0' and os.path.exists('hold'):\n        time.sleep(0.05)\n"
        "    open('scored', 'a').write(ground_truth + '\\n')\n    return 1"
    )
    more = ["rollout.n=2", "reward.function=score.py:hold", "rollout.max_sequences=1"]
    Path("hold").touch()
    # Two prompts run at once, so the last is scored only after all but the held one are recorded.
    with subprocess.Popen([sys.executable, ROOT / "apps/generate.py", *keys, *more]) as process:
        try:
            while not (Path("scored").exists() and "16" in Path("scored").read_text()):
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()
    assert not OUTPUT.exists()
    with pytest.raises(UserError, match=r"run.seed: this is 1, .* begun with 0"):
        generate(*more, "run.seed=1")

    Path("hold").unlink()
    played, play = [], Samplers.play
    monkeypatch.setattr(Samplers, "play", lambda self, *rest: played.append(rest[0]) or play(self, *rest))
    resumed = generate(*more[:2])
    assert played in ([0], [0, 8])
    assert resumed == generate(*more[:2], "run.dir=unbroken")


def test_a_slow_call_holds_up_no_other_and_few_are_begun_at_once():
    async def run():
        running, ended, last = set(), [], asyncio.Event()

        async def call(number):
            running.add(number)
            assert len(running) <= 3
            await (last.wait() if number == 0 else asyncio.sleep(0))
            running.remove(number)
            if number == 99:
                last.set()
            return number

        await as_they_end(map(call, range(100)), 3, ended.append)
        return ended

    assert asyncio.run(run()) == [*range(1, 100), 0]


def test_a_finished_output_is_left_alone_and_other_work_on_it_is_refused(generate, monkeypatch, capsys):
    shutil.copytree(tiny_models.folder(), "model")
    own = ["model.path=model", "reward.function=score.py:vowels"]
    rows = generate(*own)
    monkeypatch.delattr(Worker, "open_sampler")
    assert generate(*own, "rollout.max_sequences=3", "reward.workers=1") == rows
    assert "complete already" in capsys.readouterr().out
    for key in ("rollout.n=2", "rollout.temperature=0.5", "model.dtype=bfloat16", "reward.function=gsm8k"):
        with pytest.raises(UserError, match=key.partition("=")[0] + ": this is"):
            generate(*own, key)
    changes = {
        "prompts.jsonl": (Path("prompts.jsonl").read_bytes().replace(b'"16"', b'"17"'), "data's rows"),
        "score.py": (Path("score.py").read_bytes().replace(b"/ 8", b"/ 9"), "reward's"),
        "model/model.safetensors": (
            Path(tiny_models.folder(seed=1), "model.safetensors").read_bytes(),
            "model's",
        ),
        OUTPUT: (OUTPUT.read_bytes() + b"\n", "not as this command wrote it"),
    }
    for name, (content, message) in changes.items():
        before = Path(name).read_bytes()
        Path(name).write_bytes(content)
        with pytest.raises(UserError, match=message):
            generate(*own)
        Path(name).write_bytes(before)
    assert read() == rows


def test_a_kill_while_the_output_is_written_loses_nothing(tmp_path):
    output = tmp_path / "out.jsonl"
    with open_journal(output, {"key": 1}) as journal:
        journal.add(1, {"a": "\ud800"}, worked=True)
        journal.add(0, {"a": ""}, worked=True)
        with pytest.raises(UserError, match="Another command is writing"), open_journal(output, {"key": 1}):
            pass
        with pytest.raises(KeyboardInterrupt), journal.finishing() as draft:  # noqa: PT012
            draft.write_text("half")
            raise KeyboardInterrupt
    with open_journal(output, {"key": 1}) as journal:
        assert not journal.finished
        assert list(journal) == [{"a": ""}, {"a": "\ud800"}]
        with journal.finishing() as draft:
            draft.write_text("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.jsonl.journal", "out.jsonl"]
    database = sqlite3.connect(tmp_path / ".out.jsonl.journal")
    assert not database.execute("SELECT * FROM results").fetchall()
    database.close()


def test_a_reward_that_never_worked_can_be_mended(generate):
    Path("score.py").write_text("def score():\n    return 1 / 0")
    with pytest.raises(UserError, match="first 9 calls all failed"):
        generate("reward.function=score.py:score")
    Path("score.py").write_text("def score(ground_truth):\n    return 1 / int(ground_truth)")
    first, second, *_ = generate("reward.function=score.py:score")
    assert (first["rewards"], second["rewards"], second["failures"]) == ([None], [0.5], [None])
    assert "ZeroDivisionError" in first["failures"][0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("generate.to=prompts.jsonl", "is not as this command wrote it"),
        ("generate.to=out.txt", "must end in .jsonl or .parquet"),
        ("generate.to=prompts.jsonl/out.jsonl", "cannot write"),
        ("generate.to=out.parquet data.val=mixed.jsonl", "Parquet cannot hold"),
        ("data.val=null", "data.val: this key is required"),
        ("data.train=train.jsonl", "data.train: this has no effect"),
        ("data.prompt_key=question", "row 1: no value for 'question'"),
        ("run.steps=3", "run.steps: this has no effect"),
        ("model.lora_rank=3", "model.lora_rank: this has no effect"),
        ("data.shuffle=true", "data.shuffle: this has no effect"),
        ("validation.n=3", "rollout.n does its job"),
        ("actor.lr=1", "actor.lr: unknown key"),
        ("rollout.temperature=0 rollout.n=2", "rollout.n: this has no effect"),
        ("rollout.backend=vllm rollout.transport=ipc", "rollout.transport: this has no effect"),
        ("cluster.kind=ray cluster.workers=2 cluster.samplers=2", "cluster.workers: this has no effect"),
    ],
)
def test_a_fault_is_named_before_any_weights_load(app, keys, monkeypatch, capsys, overrides, message):
    monkeypatch.delattr(Worker, "open_sampler")
    write("mixed.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": "one"}])
    with pytest.raises(SystemExit, match="2"):
        app("generate").main([*keys, *overrides.split()])
    assert message in capsys.readouterr().err
    assert read("prompts.jsonl") == ROWS


def test_help_lists_only_keys_with_an_effect(app):
    names = {name for name, *_ in describe_keys(app("generate").Config)}
    assert {name for name in names if name.startswith(("run.", "validation."))} == {"run.dir", "run.seed"}
    assert {"rollout.n", "model.lora_adapter", "agent.tools", "generate.to"} <= names


def test_overlong_rows_can_be_dropped_and_old_responses_are_replaced(generate, capsys):
    write("old.jsonl", [{"prompt": "a" * 99}, {"prompt": "b", "responses": ["old"] * 2, "rewards": [1, 1]}])
    (row,) = generate(
        "data.val=null", "data.train=old.jsonl", "data.max_prompt_tokens=50", "data.overlong=drop"
    )
    assert (row["prompt"], len(row["responses"]), "rewards" in row) == ("b", 1, False)
    assert "leaves out the data's" in capsys.readouterr().out


def test_the_output_feeds_sft(app, generate):
    generate("rollout.n=2", "generate.to=out.parquet")
    keys = [f"model.path={tiny_models.folder()}", "data.train=out.parquet", "data.answer_key=responses.0"]
    config = load_config(app("sft").Config, None, [*keys, "run.steps=1", "run.prompts_per_step=2"])
    asyncio.run(app("sft").train(config))
    assert read(config.run.dir / "metrics.jsonl")[0]["actor/loss"] > 0


def test_an_agent_s_conversations_are_written(generate):
    Path("game.py").write_text(
        "class Game:\n    turns = 0\n    def reset(self):\n        return None\n"
        "    def step(self, reply):\n        self.turns += 1\n        return 'more', 1.0, self.turns == 2"
    )
    for row in generate("agent.environment=game.py:Game", "rollout.n=2"):
        assert row["rewards"] == [len(chat) // 2 for chat in row["conversations"]]
        assert [chat[0]["content"] for chat in row["conversations"]] == [row["prompt"]] * 2


def test_images_are_seen_and_kept_wherever_the_output_lies(generate):
    Path("data").mkdir()
    for seed in range(2):
        tiny_vision.picture(32, 16, seed).save(f"data/{seed}.png")
    write("data/a.jsonl", [{"prompt": "<image>?", "images": [f"{seed}.png"]} for seed in (0, 1, 0)])
    keys = [f"model.path={tiny_vision.folder()}", "rollout.temperature=0"]
    rows = generate(*keys, "data.val=data/a.jsonl")
    assert rows[0]["responses"] == rows[2]["responses"] != rows[1]["responses"]
    assert generate(*keys, f"data.val={OUTPUT}", "generate.to=again.jsonl") == rows
