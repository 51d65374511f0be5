"""Converted rows on disk, so that only the first launch, and of that only one rank, applies the chat template."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from data.batch import Example
from data.files import cached
from utils import digest

Item = tuple[list[Example], dict]  # one example or a pair, and what else an objective needs of the row


@dataclass
class Converted:
    """The rows of some files, and what is to be said about them."""

    items: list[tuple[list, Item]] = field(default_factory=list)  # each after its row's key; see convert_files
    notes: Counter[str] = field(default_factory=Counter)
    fields: list[str] = field(default_factory=list)  # that some row has, and that were not read
    skipped: int = 0
    first_skipped: str = ""


def save(converted: Converted, to: Path) -> None:
    examples = [example for _, (some, _) in converted.items for example in some]
    rows = [(key, [len(example.ids) for example in some], about) for key, (some, about) in converted.items]
    index = json.dumps(vars(converted) | {"items": rows})
    ids = np.concatenate([np.zeros(0, np.int32), *(example.ids for example in examples)])
    weights = np.concatenate([np.zeros(0, np.float32), *(example.weights for example in examples)])
    with to.open("wb") as file:
        np.savez(file, ids=ids, weights=weights, index=np.frombuffer(index.encode(), np.uint8))


def load(path: Path) -> Converted:
    with np.load(path) as arrays:
        ids, weights, index = arrays["ids"], arrays["weights"], json.loads(arrays["index"].tobytes())
    converted, start = Converted(**index | {"items": [], "notes": Counter(index["notes"])}), 0
    for key, lengths, about in index["items"]:
        examples = []
        for length in lengths:
            part = slice(start, start := start + length)
            examples.append(Example(ids[part], weights[part]))
        converted.items.append((key, (examples, about)))
    return converted


def remembered(convert: Callable[[], Converted], cache: Path, depends_on: object) -> Converted:
    """The name covers the code in data/ too, so an edit there is never hidden by the cache."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    return load(cached(cache / f"{digest(code, depends_on)}.examples", lambda to: save(convert(), to)))
