"""Converted rows on disk, so that only the first launch, and of that only one rank, applies the chat template."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from data.batch import Example
from data.files import cached
from utils import digest

Item = tuple[list[Example], dict]  # one example or a pair, and what else an objective needs of the row
Converted = tuple[list[Item], dict]  # the rows of some files, and what is to be said about them


def save(to: Path, items: list[Item], notes: dict) -> None:
    examples = [example for some, _ in items for example in some]
    rows = [([len(example.ids) for example in some], about) for some, about in items]
    ids = np.concatenate([np.zeros(0, np.int32), *(example.ids for example in examples)])
    weights = np.concatenate([np.zeros(0, np.float32), *(example.weights for example in examples)])
    with to.open("wb") as file:
        np.savez(file, ids, weights, json.dumps([rows, notes]).encode())


def remembered(convert: Callable[[], Converted], cache: Path, depends_on: object) -> Converted:
    """The name covers the code in data/ too, so an edit there is never hidden by the cache."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    with np.load(cached(cache / f"{digest(code, depends_on)}.examples", lambda to: save(to, *convert()))) as arrays:
        ids, weights, index = arrays.values()
    rows, notes = json.loads(index.item())
    ends = np.cumsum([length for lengths, _ in rows for length in lengths], dtype=int)
    examples = map(Example, np.split(ids, ends), np.split(weights, ends))
    return [([next(examples) for _ in lengths], about) for lengths, about in rows], notes
