"""Times how long a large file takes to be ready for training, and how much memory that takes."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows(gsm8k: Path, count: int) -> Iterator[dict[str, Any]]:
    """GSM8K's questions again and again, each made different by its number, in verl's schema."""
    found = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    for index in range(count):
        row = found[index % len(found)]
        yield {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"Problem {index}. {row['question']}"}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"].rpartition("#### ")[2]},
            "extra_info": {"index": index},
        }


def write(file: Path, made: Iterator[dict[str, Any]]) -> None:
    if file.suffix == ".parquet":  # one row group, as pandas and pyarrow write up to a million rows
        import pyarrow.json
        import pyarrow.parquet

        write(lines := file.with_suffix(".lines"), made)
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), file)
        lines.unlink()
        return
    with file.open("w") as stream:
        if file.suffix == ".csv":
            table = csv.writer(stream)
            table.writerow(["prompt", "answer"])
            table.writerows(
                [row["prompt"][0]["content"], row["reward_model"]["ground_truth"]] for row in made
            )
        else:
            stream.writelines(json.dumps(row) + "\n" for row in made)


def read(file: str, limit: str) -> None:
    """All that a run does with its data before it loads weights, and its first draw."""
    from treadle.trainer import Config, load_config
    from treadle.trainer.data import read_inputs

    keys = [
        f"model.path={MODEL}",
        f"data.train={file}",
        f"data.max_prompt_tokens={limit}",
        "data.overlong=drop",
    ]
    config = load_config(Config, None, [*keys, "reward.function=gsm8k", "rollout.backend=native"])
    inputs = read_inputs(config, (), lambda _: None, needs_answer=True)
    inputs.train.fingerprint()
    inputs.train[0]
    # Not getrusage, whose peak starts at the parent's.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(len(inputs.train), int(status["VmHWM"].split()[0]) // 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--formats", nargs="+", default=["jsonl", "parquet"], choices=["jsonl", "parquet", "csv"]
    )
    parser.add_argument("--max-prompt-tokens", default="256")
    parser.add_argument("--folder", type=Path, help="keeps the files, and uses those that it has")
    arguments = parser.parse_args()
    print("| file | rows | kept | seconds | peak memory, MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for form in arguments.formats:
            for count in arguments.rows:
                if not (file := Path(arguments.folder or scratch, f"{count}.{form}")).exists():
                    write(file, rows(arguments.gsm8k, count))
                began = time.perf_counter()
                command = [sys.executable, __file__, "read", str(file), arguments.max_prompt_tokens]
                kept, peak = map(int, subprocess.check_output(command).split())
                print(
                    f"| {form} | {count:,} | {kept:,} | {time.perf_counter() - began:.1f} | {peak:,} |",
                    flush=True,
                )


if __name__ == "__main__":
    read(*sys.argv[2:]) if sys.argv[1:2] == ["read"] else main()
