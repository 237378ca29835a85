"""The commands, with servers that they start themselves."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from serving import started

ROOT = Path(__file__).absolute().parents[2]


def until(condition, trainer=None):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        assert not trainer or trainer.poll() is None
        time.sleep(0.05)


def steps():
    path = Path("run/metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def server_of(trainer):
    """Its processes, of which the first serves HTTP."""
    children = psutil.Process(trainer.pid).children()
    (server,) = (child for child in children if any(c.status == "LISTEN" for c in child.net_connections()))
    return [server, *server.children(recursive=True)]


def ended(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("backend", "staleness"), [("vllm", 0), ("sglang", 2)])
def test_ppo_outlives_its_server_and_no_server_outlives_ppo(task, backend, staleness):
    rollout = started(backend, max_staleness=staleness, temperature=0.6, top_p=0.8, sleep=not staleness)
    command = [sys.executable, ROOT / "apps/ppo.py", *task, f"rollout={json.dumps(rollout)}"]
    trainer = subprocess.Popen([*command, "run.steps=100000", f"actor.lr={1e-5 if staleness else 1e-2}"])
    try:
        until(lambda: len(steps()) >= 3, trainer)
        first = server_of(trainer)
        first[0].kill()
        killed_at = len(steps())
        until(lambda: len(steps()) >= killed_at + 8, trainer)
        second = server_of(trainer)
        assert all(map(ended, first))
        assert len(second) > 1
    finally:
        trainer.kill()
        trainer.wait()
    until(lambda: all(map(ended, second)))

    assert [step["step"] for step in steps()] == list(range(1, len(steps()) + 1))
    assert max(step["training/rollout_probs_diff_mean"] for step in steps()) < (1e-3 if staleness else 1e-5)


def test_the_gpu_command_tries_each_transport(tmp_path):
    servers = json.dumps({"vllm": started("vllm")})
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", "--parts=vllm", f"--servers={servers}"]
    subprocess.run(command, cwd=tmp_path, check=False)  # at these sizes, timings say nothing
    part = json.loads((tmp_path / "gpu-report.json").read_text())["vllm"]
    assert part.get("targets", {}).get("worst_logp_error at most 0.05"), part
    assert part["figures"].keys() >= {"ipc", "broadcast", "disk", "adapter_overhead"}
