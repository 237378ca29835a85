"""Writes the character-count task: how often a letter is in a word of 5 to 20 random letters."""

import json
import random
import string
import sys
from pathlib import Path

SIZES = {"test": 256, "val": 64, "sft": 128, "train": 1024}


def question(generator: random.Random) -> dict[str, str]:
    """Each count, from 1 to the word's length, is as likely as any other."""
    length, letter = generator.randint(5, 20), generator.choice(string.ascii_lowercase)
    count = generator.randint(1, length)
    word = [letter] * count + generator.choices(string.ascii_lowercase.replace(letter, ""), k=length - count)
    generator.shuffle(word)
    tally = "".join(f"{each} {word[: at + 1].count(letter)}\n" for at, each in enumerate(word))
    return {
        "prompt": f"How many {letter} are there in word {'-'.join(word)}?",
        "response": f"{tally}\\boxed{{{count}}}",
        "answer": str(count),
        "data_source": "char_count",
    }


def main() -> None:
    folder, generator = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    seen = set()  # no prompt is in two files
    for name, size in SIZES.items():
        rows: list[str] = []
        while len(rows) < size:
            if (row := question(generator))["prompt"] not in seen:
                seen.add(row["prompt"])
                rows.append(json.dumps(row) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
