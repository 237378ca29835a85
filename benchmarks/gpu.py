"""Runs every GPU test and benchmark, and writes one JSON report.

It needs no network and no install: it finds treadle in this checkout. Each part runs in a process of
its own, under a time limit, so one that fails or hangs hides no other.
"""

import argparse
import asyncio
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).absolute().parent.parent

SERVERS = ("vllm", "sglang")
SERVER_TARGETS = {"worst_logp_error": ("at most", 0.05), "adapter_overhead": ("at most", 0.05)}

# In the order of running, with the most seconds that each may take, and its targets on an H100.
PARTS: dict[str, tuple[int, dict[str, tuple[str, float]]]] = {
    "tests": (150, {"failed": ("at most", 0), "passed": ("at least", 1)}),
    "models": (60, {}),
    "head": (45, {"time_over_products": ("at most", 1.25), "memory_over_plain": ("at most", 0.1)}),
    "train_0.6b_16k": (75, {"tokens_per_s": ("at least", 24_000)}),
    "train_1.7b_2k": (75, {"h100_mfu": ("at least", 0.4)}),
    "decode_1.7b": (75, {"share_of_bandwidth": ("at least", 0.6)}),
    "grpo_0.6b": (100, {}),
    "trl_0.6b": (120, {}),
    "grpo_4b": (180, {}),
    "megatron": (120, {"logp_error": ("at most", 0.05)}),
    "vllm": (450, SERVER_TARGETS),
    "sglang": (450, SERVER_TARGETS),
}
SPEEDUP_TARGET = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--seconds", type=int, default=470, help="the limit for the whole run")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try the command on any device")
    parser.add_argument(
        "--servers",
        type=json.loads,
        default={name: {} for name in SERVERS if importlib.util.find_spec(name)},
        help='the rollout keys of each installed server, as in {"vllm": {"python": "PATH"}}',
    )
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)  # run one part, in this scratch folder
    args = parser.parse_args()
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    if args.inside:
        result = measure(args.parts[0], args.inside, args.servers, tiny=args.tiny)
        (args.inside / f"{args.parts[0]}.json").write_text(json.dumps(result))
        return

    deadline = time.monotonic() + args.seconds
    absent = set(SERVERS) - set(args.servers)
    if not any(importlib.metadata.distributions(name="megatron-core")):
        absent.add("megatron")
    parts = args.parts or [name for name in PARTS if name not in absent]
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in PARTS if name in parts or name == "models"):
            report[name] = run_part(name, Path(scratch), deadline, args.servers, tiny=args.tiny)
            ours, theirs = (report.get(part, {}).get("figures") for part in ("grpo_0.6b", "trl_0.6b"))
            if name == "trl_0.6b" and ours and theirs:
                theirs["treadle_speedup"] = ours["tokens_per_s"] / theirs["tokens_per_s"]
                report[name]["targets"] = judge(theirs, {"treadle_speedup": ("at least", SPEEDUP_TARGET)})
            args.out.write_text(json.dumps(report, indent=1) + "\n")
            print(
                name,
                json.dumps({key: value for key, value in report[name].items() if key != "log"}),
                flush=True,
            )
    sys.exit(not all("figures" in part and all(part["targets"].values()) for part in report.values()))


def run_part(
    name: str, scratch: Path, deadline: float, servers: dict[str, Any], *, tiny: bool
) -> dict[str, Any]:
    limit, targets = PARTS[name]
    start, log = time.monotonic(), scratch / f"{name}.log"
    paths = [*map(str, sorted(ROOT.glob("packages/*/src"))), *sys.path]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
    }
    command = [sys.executable, __file__, "--parts", name, "--inside", str(scratch), *["--tiny"] * tiny]
    command += ["--servers", json.dumps(servers)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        status = process.wait(deadline - start if tiny else min(limit, deadline - start))
        outcome: dict[str, Any] = {"error": f"exit status {status}"}
    except subprocess.TimeoutExpired:
        outcome = {"error": "out of time"}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if (result := scratch / f"{name}.json").exists():
        figures = json.loads(result.read_text())
        outcome = {"figures": figures, "targets": judge(figures, targets)}
    if "error" in outcome or not all(outcome["targets"].values()):
        outcome["log"] = log.read_text(errors="replace")[-6000:]
    return {"seconds": round(time.monotonic() - start, 1), **outcome}


def judge(figures: dict[str, Any], targets: dict[str, tuple[str, float]]) -> dict[str, bool]:
    return {
        f"{key} {sense} {bound}": figures[key] <= bound if sense == "at most" else figures[key] >= bound
        for key, (sense, bound) in targets.items()
    }


def measure(name: str, scratch: Path, servers: dict[str, Any], *, tiny: bool) -> dict[str, Any]:
    import head
    import limits
    import random_models
    import samplers
    import torch
    from jobs import Job
    from sides import Sides

    from treadle.engines import models

    device = models.default_device()
    if device.type == "cpu" and not tiny:
        sys.exit("There is no GPU. --tiny tries the command without one.")

    def model(shape: str) -> str:
        return str(scratch / ("tiny" if tiny else shape))

    def size(real: int) -> int:
        return max(real // 64, 2) if tiny else real

    def grpo(shape: str, prompts: int, *, trl: bool = False) -> dict[str, float]:
        rows = [{"prompt": text} for text in random_models.texts(2 * size(prompts), size(512))]
        job = Job("ppo", model(shape), rows, size(prompts), 8, size(512))
        with Sides() as sides:
            done = job.with_trl(sides, scratch, str(size(8))) if trl else job.with_treadle(sides, scratch)
        return {"tokens_per_s": job.tokens_per_s(done), "peak_gib": done.peak_gib}

    match name:
        case "tests":
            return run_tests(scratch / "tests.xml")
        case "models":
            for shape in (shape for shape in random_models.SHAPES if (shape == "tiny") == tiny):
                random_models.save(shape, Path(model(shape)), device)
            versions = {
                module: importlib.import_module(module).__version__ for module in ("torch", "transformers")
            }
            return {
                "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
                **versions,
            }
        case "head":
            return head.measure(str(device), (64, 32, 4096) if tiny else None)
        case "train_0.6b_16k":
            return limits.training(model("Qwen3-0.6B"), size(16_384), rows=4)
        case "train_1.7b_2k":
            return limits.training(model("Qwen3-1.7B"), size(2048), rows=32)
        case "megatron":
            return limits.megatron(model("Qwen3-1.7B"), size(2048), rows=32)
        case "decode_1.7b":
            return limits.decoding(model("Qwen3-1.7B"), size(256), prompt=size(512), new=size(512))
        case "grpo_0.6b" | "trl_0.6b":
            return grpo("Qwen3-0.6B", 32, trl=name == "trl_0.6b")
        case "vllm" | "sglang":
            keys = {"backend": name, **servers.get(name, {})}
            return asyncio.run(samplers.server(model("Qwen3-0.6B"), keys, size(256), size(256), rounds=3))
        case _:
            return grpo("Qwen3-4B", 8)


def run_tests(report: Path) -> dict[str, Any]:
    """Only the files that mention the mark are collected: the others need packages that a GPU may lack."""
    candidates = [*ROOT.glob("packages/*/tests/test_*.py"), *ROOT.glob("tests/test_*.py")]
    files = [file for file in sorted(candidates) if "mark.gpu" in file.read_text()]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "--tb=short",
        "--continue-on-collection-errors",
    ]
    subprocess.run(
        [*command, "-p", "no:cacheprovider", f"--junitxml={report}", *files], cwd=ROOT, check=False
    )
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [
        case.get("name")
        for case in cases
        if case.find("failure") is not None or case.find("error") is not None
    ]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {
        "passed": len(cases) - len(failed) - skipped,
        "failed": len(failed),
        "skipped": skipped,
        "failures": failed,
    }


if __name__ == "__main__":
    main()
