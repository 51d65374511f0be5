"""Which rows make up each rank's micro-batches.

The order is a function of the seed and the row's number, so a resume has only a number to restore.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from data.sources import DataSource
from utils import rank, say, seed_from, world_size

BLOCK = 4096  # places of a shuffle that are worked out at once
PERIOD = 1 << 16  # rows after which a mixture's pattern repeats


class Rows(Protocol):
    """The training or validation rows of one source. A row is whatever its objective can collate."""

    def __len__(self) -> int: ...
    def get(self, index: int, seed: int) -> Any: ...  # the seed is the epoch's


class Items(list[Any]):
    """Rows that are held in memory."""

    def get(self, index: int, seed: int) -> Any:
        return self[index]


epoch_seed = lru_cache(256)(seed_from)  # every row asks for it


@lru_cache(256)
def shuffled(n: int, seed: int, block: int) -> list[int]:
    """One block of a permutation of range(n), without making the rest: a Feistel network, repeated until in range."""
    half = max(2, ((n - 1).bit_length() + 1) // 2)
    x = np.arange(block * BLOCK, min(n, (block + 1) * BLOCK), dtype=np.uint64)
    outside = np.ones(len(x), bool)
    while outside.any():
        left, right = x[outside] >> half, x[outside] & ((1 << half) - 1)
        for turn in range(6):
            mixed = (right + seed_from(seed, turn)) * 0x9E3779B97F4A7C15
            left, right = right, left ^ ((mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9 >> (64 - half))
        x[outside] = left << half | right
        outside = x >= n
    return x.tolist()


@dataclass
class Dataset:
    """The rows of every source, by its name, and the order in which training sees them."""

    train: dict[str, Rows]
    val: dict[str, Rows]
    sources: dict[str, DataSource]
    seed: int
    tokens_per_row: float
    fingerprint: str
    val_fingerprint: str
    shuffle: bool = True
    repeats: int = 1  # sequences that the objective makes of one row

    def __post_init__(self) -> None:
        sizes = {name: len(rows) * self.sources[name].weight for name, rows in self.train.items()}
        self.rows_per_epoch = sum(sizes.values())
        shares = np.array([self.sources[name].share or size for name, size in sizes.items()])
        # Each source's turns are spread evenly over the period, so that even a short run gets its shares.
        period = PERIOD if len(shares) > 1 else 1
        self.quotas = np.round(shares / shares.sum() * period).clip(min=1).astype(int).tolist()
        turns = [
            ((turn + 0.5) / quota, source, turn) for source, quota in enumerate(self.quotas) for turn in range(quota)
        ]
        self.pattern = [(source, turn) for _, source, turn in sorted(turns)]
        self.parts = list(self.train.items())

    def row(self, number: int) -> Any:
        """Every epoch of a source holds each of its rows once."""
        periods, place = divmod(number, len(self.pattern))
        source, turn = self.pattern[place]
        name, rows = self.parts[source]
        epoch, place = divmod(periods * self.quotas[source] + turn, len(rows))
        seed = epoch_seed(self.seed, name, epoch)
        if not self.shuffle:  # the first epoch starts at the very start; later ones shift, and so reach the very end
            return rows.get(place, seed if epoch else 0)
        return rows.get(shuffled(len(rows), seed, place // BLOCK)[place % BLOCK], seed)

    def report(self, total_rows: int) -> None:
        for (name, rows), quota in zip(self.parts, self.quotas, strict=True):
            share = quota / len(self.pattern)
            mixed = f"{share:.1%} of the mixture, " if name else ""
            epochs = total_rows * share / (len(rows) * self.repeats)
            say(f"{name or 'data'}: {len(rows):,} rows, {mixed}{epochs:.2f} epochs")


def my_share(numbers: Sequence[int], batch_size: int) -> list[Sequence[int]]:
    """This rank's part of `numbers`, as micro-batches. Every rank gets equally many, though some may be empty."""
    n, ranks = len(numbers), world_size()
    mine = numbers[rank() * n // ranks : (rank() + 1) * n // ranks]
    count = -(-n // (ranks * batch_size))
    return [mine[index * len(mine) // count : (index + 1) * len(mine) // count] for index in range(count)]


@dataclass
class Batch:
    """One micro-batch."""

    inputs: dict[str, Any]  # the model's arguments
    count: float  # what the loss is a sum over: target weights, pairs or completions
    tokens: int
    extra: dict[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self

        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            if not isinstance(value, Tensor):
                return value
            return value.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else value.to(device)

        inputs, extra = ({name: move(value) for name, value in part.items()} for part in (self.inputs, self.extra))
        return Batch(inputs, self.count, self.tokens, extra)
