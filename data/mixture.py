"""Which of several sources each row comes from."""

from data.order import Dataset

PERIOD = 1 << 16  # rows after which the pattern repeats


class Mixture:
    """Each source's turns are spread evenly over the period, so that even a short run gets its shares."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        shares = {name: source.share or len(data.train[name]) * source.weight for name, source in data.sources.items()}
        total = sum(shares.values())
        self.quotas = {name: max(1, round(share / total * PERIOD)) for name, share in shares.items()}
        due = {(name, turn): (turn + 0.5) / quota for name, quota in self.quotas.items() for turn in range(quota)}
        self.pattern = sorted(due, key=due.__getitem__)  # of turns that are due together, the first source's is first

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
