"""What each step of pretraining reads: token files as one stream, windows of it, and batches of windows."""

import bisect
import itertools
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from data.batch import Example, collate
from data.files import digest
from data.order import Batch
from data.tokenizer import Tokenizer
from utils import UserError, seed_from

SCAN = 1 << 24  # tokens searched at a time


@dataclass(frozen=True)
class TokenFile:
    """Where the ids lie in a token file of any format."""

    path: Path
    offset: int
    dtype: str
    length: int
    version: int  # the time of its last change, so that no stale map is reused
    origin: str  # in our own files, a hash of all that they were made from


@lru_cache(256)  # a map holds a file descriptor
def mapped(file: TokenFile) -> np.ndarray:
    return np.asarray(np.memmap(file.path, file.dtype, "r", file.offset, (file.length,)))


class Stream:
    """Tokens `start` to `stop` of some token files laid end to end."""

    def __init__(self, files: list[TokenFile], start: int = 0, stop: int | None = None) -> None:
        self.files, self.edges = files, [0, *itertools.accumulate(file.length for file in files)]
        self.start, self.stop = start, self.edges[-1] if stop is None else stop

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Stream":
        return Stream(self.files, self.start + start, self.start + stop)

    def read(self, start: int, count: int) -> np.ndarray:
        at, stop = self.start + start, min(self.start + start + count, self.stop)
        pieces: list[np.ndarray] = []
        while at < stop:
            index = bisect.bisect(self.edges, at) - 1
            pieces.append(mapped(self.files[index])[at - self.edges[index] : stop - self.edges[index]])
            at += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def fingerprint(self) -> str:
        """Its length and 64 samples, and the hashes that our own files carry."""
        samples = [self.read(len(self) * index // 64, 256).tolist() for index in range(64)]
        return digest(len(self), samples, [file.origin for file in self.files])


class Windows:
    """Consecutive windows. Each epoch of training cuts them at another offset; in validation they cover all."""

    def __init__(self, stream: Stream, block_size: int, training: bool) -> None:
        self.stream, self.block_size = stream, block_size
        self.count = max(1, len(stream) // block_size - 1) if training else -(-(len(stream) - 1) // block_size)
        self.offsets = len(stream) - self.count * block_size if training else 1

    def __len__(self) -> int:
        return self.count

    def get(self, index: int, seed: int) -> np.ndarray:
        return self.stream.read(seed % self.offsets + index * self.block_size, self.block_size + 1)


class Documents:
    """Rows that each lie within one document: its start (`truncate`), a `random` window, or all its `windows`."""

    def __init__(self, stream: Stream, block_size: int, end_id: int, policy: str) -> None:
        self.stream, self.block_size, self.policy = stream, block_size, policy
        found = [at + 1 + np.flatnonzero(stream.read(at, SCAN) == end_id) for at in range(0, len(stream), SCAN)]
        edges = np.unique(np.concatenate([[0], *found, [len(stream)]]))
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
        return self.stream.read(int(self.starts[document] + offset), int(min(self.block_size + 1, length - offset)))


def text_batch(rows: list[np.ndarray], tokenizer: Tokenizer, mask_documents: bool) -> Batch:
    tokens = np.concatenate(rows) if rows else np.zeros(1, int)
    if (highest := int(tokens.max())) >= tokenizer.size:
        raise UserError(
            f"the token files hold id {highest}, but the tokenizer has {tokenizer.size}; set data.tokenizer to theirs"
        )
    if len(set(map(len, rows))) == 1:
        table, count = tokens.reshape(len(rows), -1), len(tokens) - len(rows)
        ids, targets = (torch.from_numpy(part.astype(np.int64)) for part in (table[:, :-1], table[:, 1:]))
        batch = Batch({"ids": ids, "targets": targets}, count, count)
    else:
        batch = collate([Example(row, np.ones(len(row))) for row in rows])
    if mask_documents:
        ids = batch.inputs["ids"]
        index = torch.arange(ids.shape[1])
        starts = torch.where(ids.roll(1, 1) == tokenizer.end_id, index, 0)
        batch.inputs["positions"] = index - starts.cummax(1).values
    return batch
