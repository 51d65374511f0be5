"""Which of several sources each row comes from."""

import numpy as np

from data.order import Dataset

PERIOD = 1 << 16  # rows after which the pattern repeats


class Mixture:
    """Each source's turns are spread evenly over the period, so that even a short run gets its shares."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        shares = np.array(
            [source.share or len(data.train[name]) * source.weight for name, source in data.sources.items()]
        )
        quotas = np.round(shares / shares.sum() * PERIOD).clip(min=1).astype(int).tolist()
        self.quotas = dict(zip(data.sources, quotas, strict=True))
        turns = [((turn + 0.5) / quota, source, turn) for source, quota in enumerate(quotas) for turn in range(quota)]
        names = list(data.sources)
        self.pattern = [(names[source], turn) for _, source, turn in sorted(turns)]

    def turn(self, number: int) -> tuple[str, int]:
        """The source of row `number`, and how many rows it has given before."""
        periods, place = divmod(number, len(self.pattern))
        name, turn = self.pattern[place]
        return name, periods * self.quotas[name] + turn

    def report(self, total_rows: int) -> str:
        lines = []
        for name, rows in self.data.train.items():
            share = self.quotas[name] / len(self.pattern)
            epochs = total_rows * share / (len(rows) * self.data.repeats)
            lines.append(f"{name}: {len(rows):,} rows, {share:.1%} of the mixture, {epochs:.2f} epochs")
        return "\n".join(lines)
