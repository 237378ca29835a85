"""Kills `treadle ppo` with SIGKILL at seeded random moments, and compares its end with an unbroken run's.

Arguments other than its own go to the run, which needs `run.steps` of three times the kills or more.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

APP = Path(__file__).parent.parent / "apps/ppo.py"


def kill_after(run: subprocess.Popen[bytes], mark: Path, seconds: float) -> list[str]:
    """Kills it `seconds` after `mark` appears, or from now if that exists. Returns what outlives it."""
    while not mark.exists() and run.poll() is None:
        time.sleep(0.005)
    time.sleep(seconds)
    family = psutil.Process(run.pid).children(recursive=True)
    run.kill()
    run.wait()
    alive = psutil.wait_procs(family, timeout=10)[1]
    return [" ".join(p.cmdline())[:200] for p in alive if p.status() != psutil.STATUS_ZOMBIE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    own, others = parser.parse_known_args()
    generator, saving, left = random.Random(0), 0, []
    with tempfile.TemporaryDirectory() as scratch:
        broken, whole = Path(scratch, "broken"), Path(scratch, "whole")
        command = [sys.executable, str(APP), *others, "run.save_every=1", "run.keep_checkpoints=1"]
        began = time.monotonic()
        subprocess.run([*command, f"run.dir={whole}"], check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
        working = sum(step.get("timing_s/step", 0) for step in steps)
        starting = time.monotonic() - began - working
        for kill in range(own.kills):
            run = subprocess.Popen([*command, f"run.dir={broken}"], stdout=subprocess.DEVNULL)
            if kill % 4 == 3:  # while it starts
                left += kill_after(run, APP, generator.uniform(0, starting / 2))
            else:
                mark = broken / f"samples/train_{2 * kill + 1:06}.jsonl"
                left += kill_after(run, mark, generator.uniform(0, 2 * working / len(steps)))
                saving += any((broken / "checkpoints").glob(".step_*"))
            assert run.returncode == -9, "it ended by itself"
        subprocess.run([*command, f"run.dir={broken}"], check=True, stdout=subprocess.DEVNULL)
        ours, theirs = (
            [f.read_bytes() for f in sorted(d.glob("model/*.safetensors"))] for d in (broken, whole)
        )
    report = {"kills": own.kills, "during_a_save": saving, "left": left}
    print(json.dumps(report | {"same_weights": bool(ours) and ours == theirs}))
    sys.exit(ours != theirs or bool(left))


if __name__ == "__main__":
    main()
