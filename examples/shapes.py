"""Draw coloured shapes, with questions about them: python examples/shapes.py FOLDER

It writes train.jsonl and val.jsonl, and shuffled.jsonl: val's questions with other rows' pictures.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow"]
SIDES = {"circle": 64, "square": 4, "triangle": 3}
folder, rng = Path(sys.argv[1]), random.Random(0)


def make_row(split: str, index: int) -> dict:
    colour, shape, name = rng.choice(COLOURS), rng.choice(list(SIDES)), f"images/{split}-{index}.png"
    image = Image.new("RGB", (112, 112), (rng.randint(200, 255),) * 3)
    radius = rng.randint(22, 40)
    x, y = (rng.randint(radius, 112 - radius) for _ in "xy")
    ImageDraw.Draw(image).regular_polygon((x, y, radius), SIDES[shape], rng.uniform(-15, 15), fill=colour)
    image.save(folder / name)
    topic, answer = ("shape", shape) if index % 2 else ("colour", colour)
    question = {"role": "user", "content": f"<image>What {topic} is this?"}
    return {"messages": [question, {"role": "assistant", "content": answer}], "images": [name]}


(folder / "images").mkdir(parents=True, exist_ok=True)
train = [make_row("train", index) for index in range(2000)]
val = [make_row("val", index) for index in range(200)]
shuffled = [row | {"images": other["images"]} for row, other in zip(val, rng.sample(val, len(val)), strict=True)]
for split, rows in {"train": train, "val": val, "shuffled": shuffled}.items():
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
