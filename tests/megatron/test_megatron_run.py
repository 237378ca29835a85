"""`treadle ppo` on Megatron."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import tiny_models
import torch
from with_megatron import NEEDS_MEGATRON, on_cpu

pytestmark = NEEDS_MEGATRON

ROOT = Path(__file__).parents[2]


def run(*arguments):
    with on_cpu():
        subprocess.run([sys.executable, ROOT / "apps/ppo.py", *arguments], check=True)
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_dapo_teaches_a_mixture_of_experts_over_ray_and_one_process_goes_on_with_it(task):
    start = tiny_models.folder("qwen3_moe", spread=0.02)
    options = [
        f"--config={ROOT}/configs/recipes/dapo.yaml",
        *task,
        "data.val=val.jsonl",
        "actor.backend=megatron",
    ]
    options += [f"model.path={start}", "algorithm.overlong_buffer=1"]
    layout = ["cluster.kind=ray", "cluster.workers=2", "actor.pipeline_parallel=2"]
    run(*options, *layout, "run.steps=10")
    rewards = [line["critic/rewards/mean"] for line in run(*options, "run.steps=11") if line["step"]]
    assert len(rewards) == 11
    assert min(rewards[-3:]) > mean(rewards[:2]) + 0.3

    tokenizer = tiny_models.tokenizer()
    prompt = torch.tensor([tokenizer.encode("u:1+10=?<end>a:")])
    vowels = tokenizer.convert_tokens_to_ids([*"aeiou", "ab"])
    before, after = (
        tiny_models.plain(path)(prompt).logits[0, -1].softmax(0)[vowels].sum()
        for path in (start, "run/model")
    )
    assert after > 3 * before


def test_the_gpu_command_s_megatron_part_measures(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", "--parts", "megatron"]
    with on_cpu():
        subprocess.run(command, cwd=tmp_path, check=True)
    figures = json.loads((tmp_path / "gpu-report.json").read_text())["megatron"]["figures"]
    assert figures["tokens_per_s"] > 0
    assert figures["logp_error"] < 0.01
