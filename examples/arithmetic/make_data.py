"""Writes the quickstart's data: one-step word problems with numbers up to 40."""

import json
import random
from pathlib import Path

NAMES = ["Tom", "Mia", "Omar", "Lena", "Raj", "Ana", "Ben", "Yuki"]
THINGS = ["books", "apples", "coins", "stamps", "marbles", "pencils", "cards", "shells"]
CHANGES = {
    1: ["buys {} more", "finds {} more", "gets {} more"],
    -1: ["gives away {}", "loses {}"],
}


def main() -> None:
    generator = random.Random(0)
    # No sum appears twice, so the held-out ones are new in their numbers and not only in their words.
    sums = [(a, sign, b) for a in range(2, 41) for b in range(1, min(a, 11)) for sign in CHANGES]
    generator.shuffle(sums)
    for split, part in (("val", sums[:96]), ("train", sums[96:496])):
        with Path(__file__).with_name(f"{split}.jsonl").open("w") as file:
            for a, sign, b in part:
                name, things = generator.choice(NAMES), generator.choice(THINGS)
                change = generator.choice(CHANGES[sign]).format(b)
                question = f"{name} has {a} {things} and {change}. How many {things} does {name} have now?"
                print(
                    json.dumps(
                        {"prompt": question, "answer": str(a + sign * b), "data_source": "arithmetic"}
                    ),
                    file=file,
                )


if __name__ == "__main__":
    main()
