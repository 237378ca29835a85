"""Writes the character-count task: how often a letter is in a word of random letters."""

import json
import random
import string
import sys
from pathlib import Path

# Each file's rows, and the fewest and the most letters in their words.
FILES = {"test": (512, 5, 20), "sft": (480, 3, 5), "train": (1024, 5, 20)}


def question(generator: random.Random, length: int) -> dict[str, str]:
    """Each count, from 1 to `length`, is equally likely. The response numbers the letter as it comes."""
    letter = generator.choice(string.ascii_lowercase)
    count = generator.randint(1, length)
    word = [letter] * count + generator.choices(string.ascii_lowercase.replace(letter, ""), k=length - count)
    generator.shuffle(word)
    tally = [str(word[: at + 1].count(each)) if each == letter else each for at, each in enumerate(word)]
    return {
        "prompt": f"How many {letter} are there in word {'-'.join(word)}?",
        "response": f"{'-'.join(tally)}\n\\boxed{{{count}}}",
        "answer": str(count),
        "data_source": "char_count",
    }


def main() -> None:
    folder, generator = Path(sys.argv[1]), random.Random(7)
    folder.mkdir(parents=True, exist_ok=True)
    seen = set()  # no prompt is in two files
    for name, (size, *lengths) in FILES.items():
        rows: list[str] = []
        while len(rows) < size:
            if (row := question(generator, generator.randint(*lengths)))["prompt"] not in seen:
                seen.add(row["prompt"])
                rows.append(json.dumps(row) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
