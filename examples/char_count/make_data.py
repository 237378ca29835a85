"""Writes the character-count task: how often a letter is in a word of random letters."""

import json
import random
import string
import sys
from pathlib import Path

FILES = {"test": 512, "sft": 900, "train": 1024}  # their rows
LETTERS = (5, 20)  # the fewest and the most in a word
WORKED = 0.4  # the share of responses that show their work


def question(generator: random.Random) -> dict[str, str]:
    """Each count up to the length is equally likely. A worked response numbers the letter as it comes."""
    length = generator.randint(*LETTERS)
    letter = generator.choice(string.ascii_lowercase)
    count = generator.randint(1, length)
    word = [letter] * count + generator.choices(string.ascii_lowercase.replace(letter, ""), k=length - count)
    generator.shuffle(word)
    tally = [str(word[: at + 1].count(each)) if each == letter else each for at, each in enumerate(word)]
    work = "-".join(tally) + "\n" if generator.random() < WORKED else ""
    return {
        "prompt": f"How many {letter} are there in word {'-'.join(word)}?",
        "response": f"{work}\\boxed{{{count}}}",
        "answer": str(count),
        "data_source": "char_count",
    }


def main() -> None:
    folder, generator = Path(sys.argv[1]), random.Random(7)
    folder.mkdir(parents=True, exist_ok=True)
    seen = set()  # no prompt is in two files
    for name, size in FILES.items():
        rows: list[str] = []
        while len(rows) < size:
            if (row := question(generator))["prompt"] not in seen:
                seen.add(row["prompt"])
                rows.append(json.dumps(row) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
