"""Token files as one stream, and rows that keep to its documents."""

import bisect
import itertools
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data import Windows
from utils import UserError, seed_from

SCAN = 1 << 22  # tokens searched at a time


class TokenFile(NamedTuple):
    """Where the ids lie in a token file of any format."""

    path: Path
    offset: int
    dtype: str
    length: int
    version: int  # the time of its last change, so that no stale map is reused
    origin: str  # in our own files, a hash of all that they were made from
    rows: tuple  # how many were read for it, how many of them were skipped, and the first of those


@lru_cache(256)  # a map holds a file descriptor
def mapped(file: TokenFile) -> np.ndarray:
    return np.asarray(np.memmap(file.path, file.dtype, "r", file.offset, (file.length,)))


class Stream:
    """Some token files laid end to end. Our last end token separates nothing, and is left out."""

    def __init__(self, files: list[TokenFile], vocab_size: int, origins: list[str]) -> None:
        self.files, self.vocab_size, self.origins = files, vocab_size, origins
        self.edges = [0, *itertools.accumulate(file.length for file in files)]

    def __len__(self) -> int:
        return self.edges[-1] - bool(self.files[-1].origin)

    def __getitem__(self, part: slice) -> np.ndarray:
        at, stop, _ = part.indices(len(self))
        pieces = [np.zeros(0, np.int64)]
        while at < stop:
            index = bisect.bisect(self.edges, at) - 1
            file = self.files[index]
            ids = mapped(file)[at - self.edges[index] : stop - self.edges[index]]
            if ids.max() >= self.vocab_size:
                raise UserError(
                    f"{file.path}, read as {ids.dtype.name}, holds id {ids.max()}, but the tokenizer has "
                    f"{self.vocab_size}; set data.tokenizer to the one that made it, or data.token_dtype"
                )
            pieces.append(ids)
            at += len(ids)
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")


class Documents:
    """Rows that each lie within one document: its start (`truncate`), a `random` window, or all its `windows`."""

    def __init__(self, windows: Windows, end_id: int, policy: str) -> None:
        self.ids, self.policy, length = windows.ids, policy, len(windows.ids)
        block_size = self.block_size = windows.block_size
        found = [at + 1 + np.flatnonzero(self.ids[at : at + SCAN] == end_id) for at in range(0, length, SCAN)]
        edges = np.unique(np.concatenate([[0], *found, [length]]))
        usable = np.diff(edges) > 1
        self.starts, self.lengths = edges[:-1][usable], np.diff(edges)[usable]
        counts = -(-(self.lengths - 1) // block_size) if policy == "windows" else np.ones_like(self.lengths)
        self.first_rows = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def get(self, index: int, seed: int) -> np.ndarray:
        document = np.searchsorted(self.first_rows, index, "right") - 1
        offset, length = (index - self.first_rows[document]) * self.block_size, self.lengths[document]
        if self.policy == "random":
            offset = seed_from(seed, index) % max(1, length - self.block_size)
        start = self.starts[document] + offset
        return self.ids[start : start + min(self.block_size + 1, length - offset)]
