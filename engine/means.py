"""Means that are exact however their sums were split over batches and ranks."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from utils import gather

Sums = dict[str, tuple[Tensor | float, Tensor | float]]  # name -> (a sum, what it is a sum over)


class Means:
    """Sums that stay on the device until they are read. Dividing once, at the end, avoids means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, sums: Sums, prefix: str = "") -> None:
        for name, (total, count) in sums.items():
            pair = self.sums[prefix + name]
            pair[0], pair[1] = pair[0] + total, pair[1] + count

    def read(self) -> dict[str, float]:
        """The means over all ranks since the last reading."""
        everyone = Means()
        for sums in gather({name: (float(total), float(count)) for name, (total, count) in self.sums.items()}):
            everyone.add(dict(sums))
        self.sums.clear()
        return {name: total / count for name, (total, count) in everyone.sums.items() if count}


def means_of(many: list[Sums], prefix: str) -> dict[str, float]:
    means = Means()
    for sums in many:
        means.add(sums, prefix)
    return means.read()
