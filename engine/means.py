"""Means that are exact however their sums were split over batches and ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from utils import gather

Sums = dict[str, tuple[Tensor | float, Tensor | float]]  # name -> (a sum, what it is a sum over)


class Means:
    """Sums that stay on the device until they are read. Dividing once, at the end, avoids means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, list[tuple[Tensor | float, Tensor | float]]] = defaultdict(list)

    def add(self, sums: Sums, prefix: str = "") -> None:
        for name, pair in sums.items():
            self.sums[prefix + name].append(pair)

    def read(self) -> dict[str, float]:
        """The means over all ranks since the last reading."""
        mine = {name: [add_up(values) for values in zip(*pairs, strict=True)] for name, pairs in self.sums.items()}
        self.sums.clear()
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for theirs in gather(mine):
            for name, (total, count) in theirs.items():
                totals[name] += total
                counts[name] += count
        return {name: totals[name] / count for name, count in counts.items() if count}


def add_up(values: Sequence[Tensor | float]) -> float:
    """In double precision, with one wait for the device."""
    tensors = [value.detach().reshape(()) for value in values if isinstance(value, Tensor)]
    numbers = [float(value) for value in values if not isinstance(value, Tensor)]
    return sum(numbers + (torch.stack(tensors).tolist() if tensors else []))


def means_of(many: list[Sums], prefix: str) -> dict[str, float]:
    means = Means()
    for sums in many:
        means.add(sums, prefix)
    return means.read()
