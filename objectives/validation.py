"""Which rows an evaluation sees, and the means of their scores. Neither depends on the batch size or the ranks."""

import math
from collections.abc import Callable
from typing import Any

from data.order import Dataset, Rows, my_share
from engine.means import Means, Sums
from trainer_config import TrainingConfig

ROWS_PER_ITER = 16  # what one of eval_iters stands for
Score = Callable[[list[Any]], Sums]


def row_limit(cfg: TrainingConfig) -> float:
    """Of each source. A conversation or a pair counts as block_size tokens."""
    rows = cfg.eval_iters * ROWS_PER_ITER if cfg.eval_tokens is None else math.ceil(cfg.eval_tokens / cfg.block_size)
    return rows or math.inf


def validation_fingerprint(data: Dataset, cfg: TrainingConfig) -> str:
    return f"{data.val_fingerprint} {[min(len(rows), row_limit(cfg)) for rows in data.val.values()]}"


def mean_scores(score: Score, split: dict[str, Rows], limit: float, batch_size: int, prefix: str) -> dict[str, float]:
    """Over up to `limit` rows of each source, spread evenly. Each named source also gets means of its own."""
    means = Means()
    for name, rows in split.items():
        count = int(min(len(rows), limit))
        for part in my_share(range(count), batch_size):
            sums = score([rows.get(index * len(rows) // count, 0) for index in part])
            means.add(sums, prefix)
            if name:
                means.add({f"{key}/{name}": pair for key, pair in sums.items() if "/" not in key}, prefix)
    return means.read()


def validate(score: Score, data: Dataset, cfg: TrainingConfig) -> dict[str, float]:
    return mean_scores(score, data.val, row_limit(cfg), cfg.batch_size, "val/")


def score_training_rows(score: Score, data: Dataset, cfg: TrainingConfig) -> dict[str, float]:
    """As many as validation sees, so that it takes no longer."""
    limit = min(row_limit(cfg), max(map(len, data.val.values()), default=math.inf))
    return mean_scores(score, data.train, limit, cfg.batch_size, "eval_train/")
