"""Draw coloured shapes, with questions about them: python examples/shapes.py FOLDER

It writes train.jsonl and val.jsonl, and shuffled.jsonl: val's questions with other rows' pictures.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS, SHAPES = ["red", "green", "blue", "yellow"], ["circle", "square", "triangle"]


def draw(path: Path, colour: str, shape: str, rng: random.Random) -> None:
    image = Image.new("RGB", (112, 112), (grey := rng.randint(200, 255), grey, grey))
    radius = rng.randint(22, 40)
    x, y = (rng.randint(radius, 112 - radius) for _ in "xy")
    sides = {"circle": 64, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, rng.uniform(-15, 15), fill=colour)
    image.save(path)


def make_rows(folder: Path, split: str, count: int, rng: random.Random) -> list[dict]:
    rows = []
    for index in range(count):
        facts, name = {"colour": rng.choice(COLOURS), "shape": rng.choice(SHAPES)}, f"images/{split}-{index}.png"
        draw(folder / name, facts["colour"], facts["shape"], rng)
        topic = ["colour", "shape"][index % 2]
        question = {"role": "user", "content": f"<image>What {topic} is this?"}
        rows.append({"messages": [question, {"role": "assistant", "content": facts[topic]}], "images": [name]})
    return rows


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    train, val = make_rows(folder, "train", 2000, rng), make_rows(folder, "val", 200, rng)
    shuffled = [row | {"images": other["images"]} for row, other in zip(val, rng.sample(val, len(val)), strict=True)]
    for split, rows in {"train": train, "val": val, "shuffled": shuffled}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
