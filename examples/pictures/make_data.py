"""Draws the pictures of this example, and writes its rows beside them: `python make_data.py [FOLDER]`."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
QUESTION = "<image>Which colour is the {shape}?"


def write(folder: Path, split: str, count: int, generator: random.Random) -> None:
    """A circle and a square of different colours, so that the answer depends on the question."""
    rows = []
    for index in range(count):
        picture = Image.new("RGB", (128, 128), "white")
        draw = ImageDraw.Draw(picture)
        colours = dict(
            zip(generator.sample(["circle", "square"], 2), generator.sample(COLOURS, 2), strict=True)
        )
        for side, (shape, colour) in enumerate(colours.items()):
            size = generator.randint(36, 52)
            x, y = 64 * side + generator.randint(4, 60 - size), generator.randint(4, 124 - size)
            (draw.ellipse if shape == "circle" else draw.rectangle)((x, y, x + size, y + size), colour)
        picture.save(folder / (name := f"{split}_{index}.png"))
        shape = generator.choice(sorted(colours))
        rows.append({"prompt": QUESTION.format(shape=shape), "images": [name], "answer": colours[shape]})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "data"
    target.mkdir(exist_ok=True)
    write(target, "train", 128, random.Random(0))
    write(target, "val", 40, random.Random(1))
