import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def speed(tmp_path):
    """Runs the command at its toy size, and gives its exit status and its table."""
    rows = ({"question": f"What is {i} + {i % 7}?", "answer": f"#### {i + i % 7}"} for i in range(100))
    (tmp_path / "gsm8k.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def speed(*words):
        command = [sys.executable, BENCHMARKS / "speed.py", "--gsm8k=gsm8k.jsonl", "--json=table.json"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        done = subprocess.run(
            [*command, "--toy", "--steps=1", *words],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            check=False,
        )
        table = json.loads((tmp_path / "table.json").read_text())
        assert [line.split()[1] for line in done.stdout.decode().splitlines()[2:]] == [
            row["feature"] for row in table
        ]
        return done.returncode, table

    return speed


def test_each_kind_of_feature_gets_a_figure_beside_its_peer_or_limit(speed):
    names = ["critic", "lora", "images", "multi_turn", "sft", "reward_model", "distill", "generate/short"]
    names += ["eval", "check", "report", "weight_sync", "checkpoint", "export", "data", "data_proto"]
    status, table = speed("--size", "small", "--only", *names)

    assert status == 0
    assert {row["feature"].removesuffix("/small") for row in table} == set(names)
    for row in table:
        ours, theirs = row["treadle"], row["its figure"]
        assert row["ratio"] == pytest.approx(ours / theirs if row["unit"].endswith("/s") else theirs / ours)


def test_a_feature_or_a_peer_that_fails_hides_no_other(speed, tmp_path):
    (tmp_path / "trl.py").write_text("raise ImportError('this TRL is broken')")
    # Four rows are enough for GRPO, and too few for the pairs of `dpo`.
    lines = (tmp_path / "gsm8k.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "gsm8k.jsonl").write_text("".join(lines[:4]))
    status, table = speed("--size", "small", "--only", "moe", "dpo", "data_proto")

    assert status == 1
    peerless, failed, fine = table
    assert peerless["treadle"] > 0
    assert peerless["beside"] == "TRL FAILED"
    assert failed["input"] == "FAILED"
    assert fine["ratio"] > 0
