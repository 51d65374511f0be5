"""The size dial on text that the run will see more than once."""

from typing import Any

import torch

from utils import say

FEW_IDS = 512  # these make so few n-grams that the table has little to learn by heart
TABLE_KEYS = {"model.ngram", "model.ngram_rows", "training.ngram_lr"}


def drop_table(task: Any) -> None:
    """The n-gram table learns a text by heart in one pass, and from the second on does more harm than good."""
    launch, config = task.launch, task.config
    if task.arch.ngram == 1 or task.arch.vocab_size <= FEW_IDS:
        return
    if launch.origin or launch.start or TABLE_KEYS & launch.given.keys():
        return say("note: the n-gram table learns repeated text by heart; a new run with ngram=1 will end lower")
    say("chose ngram=1, as the run repeats its text")
    config.ngram = task.arch.ngram = 1
    task.model.embed_ngrams = None
    if not config.dry_run:  # anew, as it may be sharded
        torch.manual_seed(config.seed % 2**64)
        task.make_model(None)
