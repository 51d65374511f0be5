"""Examples of any length, and micro-batches made of them."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from data.order import Batch

ATTENTION_PARITY = 600  # roughly the row length at which masked attention costs as much as the rest of a block
SHORTEST_BUCKET = 128


@dataclass
class Example:
    """One sequence of tokens, and what of it is trained on."""

    ids: np.ndarray
    weights: np.ndarray  # of each token as a target; the first is never one
    images: list[Path] = field(default_factory=list)


def arrange(lengths: list[int], width: int) -> list[list[int]]:
    """Examples into rows of at most `width`: longest first, each into the emptiest row.

    Fewer rows waste less on padding but more on attention across examples, so a few counts are priced.
    """

    def fill(count: int) -> tuple[float, list[list[int]]]:
        rows: list[list[int]] = [[] for _ in range(count)]
        filled = [0] * count
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            emptiest = filled.index(min(filled))
            rows[emptiest].append(index)
            filled[emptiest] += lengths[index]
        return count * max(filled) * (1 + max(filled) / ATTENTION_PARITY) if max(filled) <= width else math.inf, rows

    if not lengths:
        return []
    full = sum(lengths) // max(lengths)  # as many rows as leave the longest example no padding
    counts = filter(None, (full // 2, full - 1, full, full + 1, len(lengths)))
    return min(map(fill, counts), key=lambda priced: priced[0])[1]


def collate(examples: list[Example], pack_to: int = 0) -> Batch:
    """One padded row per example, or with `pack_to` several end to end, which do not see each other.

    The targets are flat and in the examples' order. `extra` has `owner`, each target's example; `sequence`, each
    position's; and `shares`, each example's part of the count. Padding belongs to example len(examples).
    """
    n, lengths = len(examples), [len(example.ids) - 1 for example in examples]
    rows = arrange(lengths, pack_to) if pack_to else [[index] for index in range(n)]
    shape = (max(1, len(rows)), max((sum(lengths[index] for index in row) for row in rows), default=1))
    ids, targets, positions = np.zeros((3, *shape), np.int64)
    weights, sequence = np.zeros(shape, np.float32), np.full(shape, n)
    for number, row in enumerate(rows):
        start = 0
        for index in row:
            example, place = examples[index], (number, slice(start, start := start + lengths[index]))
            ids[place], targets[place], weights[place] = example.ids[:-1], example.ids[1:], example.weights[1:]
            positions[place], sequence[place] = np.arange(lengths[index]), index
    # A rank without targets still needs one, of weight 0, for its backward pass to reach every weight.
    select = np.flatnonzero(weights) if weights.any() else np.zeros(1, np.int64)
    select = select[sequence.take(select).argsort(stable=True)]
    inputs = {"ids": ids, "select": select, "targets": targets.take(select), "weights": weights.take(select)}
    if len(rows) < n:
        inputs["positions"] = positions
    shares = np.array([example.weights[1:].sum() for example in examples], np.float32)
    extra = {"owner": sequence.take(select), "sequence": sequence.ravel(), "shares": shares}
    inputs, extra = tree_map(torch.from_numpy, (inputs, extra))
    return Batch(inputs, float(weights.sum(dtype=np.float64)), sum(lengths), extra)


def pad_rows(rows: list[np.ndarray]) -> Batch:
    """Rows of text, of which some are shorter than others."""
    return collate([Example(row, np.ones(len(row))) for row in rows])


def bucketed(batch: Batch) -> Batch:
    """What `collate` made, as one row, padded to one of four lengths in each doubling. Flat places stay as they are."""
    if "sequence" not in batch.extra:
        return batch
    ids = batch.inputs["ids"]
    positions = batch.inputs.get("positions", torch.arange(ids.shape[1]).expand_as(ids))
    step = max(SHORTEST_BUCKET, 2 ** (ids.numel().bit_length() - 3))
    padding = (0, -ids.numel() % step)
    inputs = {"ids": F.pad(ids.reshape(1, -1), padding), "positions": F.pad(positions.reshape(1, -1), padding)}
    sequence = F.pad(batch.extra["sequence"], padding, value=len(batch.extra["shares"]))
    return Batch(batch.inputs | inputs, batch.count, batch.tokens, batch.extra | {"sequence": sequence})


def per_example(values: Tensor, batch: Batch) -> Tensor:
    """Sums of one value per target over each example."""
    n = len(batch.extra["shares"])
    return values.new_zeros(n + 1).index_add(0, batch.extra["owner"], values)[:n]
