import json
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def speed(tmp_path, monkeypatch, capsys):
    """Runs the command at its toy size, and gives its exit status and its table."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS)

    def speed(questions, *names):
        rows = ({"question": f"What is {i} + 7?", "answer": f"#### {i + 7}"} for i in range(questions))
        Path("gsm8k.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = ["--gsm8k=gsm8k.jsonl", "--json=table.json", "--toy", "--steps=1", "--size=small", "--only"]
        monkeypatch.setattr(sys, "argv", ["speed", *words, *names])
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(BENCHMARKS / "speed.py"), run_name="__main__")
        table, printed = json.loads(Path("table.json").read_text()), capsys.readouterr().out.splitlines()
        assert [line.split()[1] for line in printed[2:]] == [row["feature"] for row in table]
        return end.value.code, table

    return speed


def test_each_kind_of_feature_gets_a_figure_beside_its_peer_or_limit(speed):
    names = ["critic", "lora", "images", "multi_turn", "sft", "reward_model", "distill", "generate/short"]
    names += ["eval", "check", "report", "weight_sync", "checkpoint", "export", "data", "data_proto"]
    status, table = speed(100, *names)

    assert status == 0
    assert {row["feature"].removesuffix("/small") for row in table} == set(names)
    for row in table:
        ours, theirs = row["treadle"], row["its figure"]
        assert row["ratio"] == pytest.approx(ours / theirs if row["unit"].endswith("/s") else theirs / ours)


def test_a_feature_or_a_peer_that_fails_hides_no_other(speed, tmp_path, monkeypatch):
    (tmp_path / "trl.py").write_text("raise ImportError('this TRL is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    status, (peerless, failed, fine) = speed(4, "moe", "dpo", "data_proto")  # too few questions for `dpo`

    assert status == 1
    assert peerless["treadle"] > 0
    assert peerless["beside"] == "TRL FAILED"
    assert failed["input"] == "FAILED"
    assert fine["ratio"] > 0
