"""Which validation rows an evaluation sees, and the means of their scores."""

from collections.abc import Callable
from typing import Any

from data.order import Dataset, Rows, my_share
from engine.means import Means, Sums
from trainer_config import TrainingConfig


def count_seen(rows: Rows, cfg: TrainingConfig) -> int:
    return min(len(rows), cfg.eval_iters * cfg.batch_size) if cfg.eval_iters else len(rows)


def validation_fingerprint(data: Dataset, cfg: TrainingConfig) -> str:
    return f"{data.val_fingerprint} {[count_seen(rows, cfg) for rows in data.val.values()]}"


def validate(score: Callable[[list[Any]], Sums], data: Dataset, cfg: TrainingConfig) -> dict[str, float]:
    """Over all the rows, or `eval_iters` batches spread evenly. Each named source also gets means of its own."""
    means = Means()
    for name, rows in data.val.items():
        count = count_seen(rows, cfg)
        for part in my_share(range(count), cfg.batch_size):
            sums = score([rows.get(index * len(rows) // count, 0) for index in part])
            means.add(sums, "val/")
            if name:
                means.add({f"{key}/{name}": pair for key, pair in sums.items() if "/" not in key}, "val/")
    return means.read()
