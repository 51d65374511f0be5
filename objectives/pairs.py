"""Pairs of a chosen and a rejected answer, which DPO and reward models learn from."""

from functools import partial

import torch
from torch import Tensor

from data.batch import Example, collate
from data.examples import Converter, example_dataset
from data.order import Batch, Dataset
from engine.means import Sums
from objectives.base import Objective


class Pairs(Objective):
    """Reads and collates pairs. Each counts once in the loss."""

    defaults = {"training.dropout": 0.0}  # it compares forward passes, which dropout would blur
    weighs_tokens = False

    def load_data(self) -> Dataset:
        converter = Converter(self.config, self.tokenizer)
        longest = self.config.block_size + (not self.reward_head)  # only a scorer reads the last token
        convert = partial(converter.pair, length=longest)
        return example_dataset(self.config, self.sources, converter, convert, cache_as=f"pairs of {longest}")

    def prepare(self, example: Example) -> Example:
        return example

    def collate(self, rows: list) -> Batch:
        """Examples alternate: chosen, rejected, chosen, ..."""
        examples = [self.prepare(example) for pair, _ in rows for example in pair]
        batch = collate(examples, self.pack_to)
        batch.count = len(rows)
        batch.extra["lengths"] = batch.extra["shares"]
        batch.extra["shares"] = torch.full((len(examples),), 0.5)
        return batch


def pair_sums(margins: Tensor) -> Sums:
    return {"margin": (margins.detach().sum(), len(margins)), "accuracy": ((margins > 0).sum(), len(margins))}
