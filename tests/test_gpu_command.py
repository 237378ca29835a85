import json
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).parent.parent / "benchmarks/gpu.py"), "--tiny"]


def test_each_kind_of_part_measures_and_one_that_fails_hides_no_other(tmp_path, monkeypatch):
    (tmp_path / "trl.py").write_text("raise ImportError('this TRL is broken')")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    parts = ["head", "train_1.7b_2k", "decode_1.7b", "trl_0.6b", "grpo_4b"]
    result = subprocess.run([*COMMAND, "--parts", *parts], cwd=tmp_path, check=False)
    report = json.loads((tmp_path / "gpu-report.json").read_text())

    assert result.returncode == 1
    assert list(report) == ["models", *parts]
    assert "this TRL is broken" in report["trl_0.6b"]["log"]
    assert report["head"]["figures"]["time_over_products"] > 0
    for part in ("train_1.7b_2k", "decode_1.7b", "grpo_4b"):
        assert report[part]["figures"]["tokens_per_s"] > 0, report[part]


def test_parts_past_the_time_limit_are_ended_and_reported(tmp_path):
    subprocess.run([*COMMAND, "--seconds=0"], cwd=tmp_path, check=False)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert [part["error"] for part in report.values()] == ["out of time"] * 9
