"""Writes word problems whose numbers are too large for a small model. Each follows a worked example."""

import json
import random
from pathlib import Path

PROBLEMS = {
    "A shop has {} pens and buys {} more. How many has it now?": int.__add__,
    "A farm has {} hens and {} ducks. How many birds is that?": int.__add__,
    "A shop has {} pens and sells {}. How many are left?": int.__sub__,
    "A book has {} pages, and Mia has read {}. How many are left?": int.__sub__,
    "There are {} boxes of {} pens each. How many pens is that?": int.__mul__,
}


def worked(question: str, expression: str, result: int) -> list[dict]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": f"It is {result}."},
    ]


def main() -> None:
    generator = random.Random(0)
    examples = [
        *worked("There are 31 bags of 12 nuts each. How many nuts is that?", "31 * 12", 372),
        *worked("Tom has 520 coins and loses 75. How many are left?", "520 - 75", 445),
    ]
    for split, count in (("train", 64), ("val", 32)):
        with Path(__file__).with_name(f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                text, solve = generator.choice(list(PROBLEMS.items()))
                a, b = generator.randrange(200, 1000), generator.randrange(23, 100)
                prompt = [*examples, {"role": "user", "content": text.format(a, b)}]
                print(json.dumps({"prompt": prompt, "answer": solve(a, b), "data_source": "sums"}), file=file)


if __name__ == "__main__":
    main()
