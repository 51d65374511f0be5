"""Converted rows on disk, so that only the first launch, and of that only one rank, applies the chat template."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data.batch import Example
from data.files import cached
from utils import digest

Item = tuple[list[Example], dict[str, Any]]  # one example or a pair, and what else an objective needs of the row


@dataclass
class Converted:
    """The rows of some files, and what is to be said about them."""

    items: list[tuple[int, Item | None]] = field(default_factory=list)  # each after a number drawn from its prompt
    notes: Counter[str] = field(default_factory=Counter)
    fields: list[str] = field(default_factory=list)  # that some row has, and that were not read
    skipped: int = 0
    first_skipped: str = ""


def save(converted: Converted, to: Path) -> None:
    examples = [example for _, item in converted.items if item for example in item[0]]
    rows = [
        (draw, ([len(example.ids) for example in item[0]], item[1]) if item else None) for draw, item in converted.items
    ]
    index = json.dumps(vars(converted) | {"items": rows})
    ids = np.concatenate([np.zeros(0, np.int32), *(example.ids for example in examples)])
    weights = np.concatenate([np.zeros(0, np.float32), *(example.weights for example in examples)])
    with to.open("wb") as file:
        np.savez(file, ids=ids, weights=weights, index=np.frombuffer(index.encode(), np.uint8))


def load(path: Path) -> Converted:
    with np.load(path) as arrays:
        ids, weights, index = arrays["ids"], arrays["weights"], json.loads(arrays["index"].tobytes())
    converted, start = Converted(**index | {"items": [], "notes": Counter(index["notes"])}), 0
    for draw, row in index["items"]:
        examples = []
        for length in row[0] if row else ():
            examples.append(Example(ids[start : start + length], weights[start : start + length]))
            start += length
        converted.items.append((draw, (examples, row[1]) if row else None))
    return converted


def remembered(convert: Callable[[], Converted], cache: Path, depends_on: object) -> Converted:
    """The name covers the code in data/ too, so an edit there is never hidden by the cache."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    return load(cached(cache / f"{digest(code, depends_on)}.examples", lambda to: save(convert(), to)))
