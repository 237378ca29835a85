"""Writes GSM8K (OpenAI, MIT licence) as train.parquet and test.parquet, in verl's schema."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from treadle.protocol import UserError
from treadle.trainer.data.files import read_rows

INSTRUCTION = 'Work through it step by step, and end with "####" and the number.'


def convert(place: str, row: dict[str, Any], split: str, index: int) -> dict[str, Any]:
    _, marker, result = str(row.get("answer")).rpartition("####")
    if not marker or not row.get("question"):
        raise UserError(f"{place}: a row of GSM8K has a question, and an answer that ends in #### NUMBER.")
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{row['question']}\n{INSTRUCTION}"}],
        "reward_model": {"style": "rule", "ground_truth": result.strip().replace(",", "")},
        "completion": row["answer"],  # for `treadle sft`
        "extra_info": {"split": split, "index": index, "question": row["question"]},
    }


def locate(source: str, split: str) -> str:
    files = [file for suffix in ("jsonl", "parquet") if (file := Path(source, f"{split}.{suffix}")).is_file()]
    return str(files[0]) if files else f"{source}:main:{split}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source",
        default="openai/gsm8k",
        help="the hub id, its folder, or a folder with train.jsonl and test.jsonl",
    )
    parser.add_argument("--to", type=Path, default=Path(__file__).parent / "data", help="the folder to write")
    arguments = parser.parse_args()
    try:
        for split in ("train", "test"):
            found = read_rows(locate(arguments.source, split), "train")
            rows = [convert(place, row, split, index) for index, (place, row) in enumerate(found)]
            arguments.to.mkdir(parents=True, exist_ok=True)
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(rows), file := arguments.to / f"{split}.parquet"
            )
            print(f"{file}: {len(rows):,} rows")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
