"""Pairs of a chosen and a rejected answer; and DPO and IPO, which raise the first relative to the starting model."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import collate, per_example
from data.examples import Converter, example_dataset
from data.order import Batch, Dataset
from engine.means import Sums
from model import Model
from objectives.base import Objective
from objectives.judge import last_token, logprobs
from utils import UserError


class Pairs(Objective):
    """Reads and collates pairs. Each counts once in the loss."""

    defaults = {"training.dropout": 0.0}  # it compares forward passes, which dropout would blur
    weighs_tokens = False

    def load_data(self) -> Dataset:
        converter = Converter(self.config, self.tokenizer)
        longest = self.config.block_size + (not self.reward_head)  # only a scorer reads the last token
        convert = partial(converter.pair, length=longest)
        return example_dataset(self.config, self.sources, converter, convert, cache_as=f"pairs of {longest}")

    def collate(self, rows: list) -> Batch:
        """Examples alternate: chosen, rejected, chosen, ..."""
        examples = [last_token(side) if self.reward_head else side for pair, _ in rows for side in pair]
        batch = collate(examples, self.pack_to)
        batch.count = len(rows)
        batch.extra |= {"lengths": batch.extra["shares"], "shares": torch.full([len(examples)], 0.5)}
        return batch


def pair_sums(margins: Tensor) -> Sums:
    return {"margin": (margins.detach().sum(), len(margins)), "accuracy": ((margins > 0).sum(), len(margins))}


class Dpo(Pairs):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    section = "dpo"

    def load_data(self) -> Dataset:
        if self.config.ipo and self.config.label_smoothing:
            raise UserError("the IPO loss has no label_smoothing; drop one")
        self.run.keep("base")
        return super().load_data()

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.reference = self.reference_model()

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        cfg, lengths = self.config.dpo, batch.extra["lengths"]
        with torch.no_grad():
            reference = per_example(logprobs(self.reference, batch)[0], batch)
        tokens, routings = logprobs(model, batch)
        policy = per_example(tokens, batch)
        gain = policy - reference
        margins = cfg.beta * (gain[0::2] - gain[1::2])
        if cfg.ipo:
            per_token = gain / lengths
            losses = (per_token[0::2] - per_token[1::2] - 1 / (2 * cfg.beta)) ** 2
        else:
            losses = -(1 - cfg.label_smoothing) * F.logsigmoid(margins) - cfg.label_smoothing * F.logsigmoid(-margins)
        losses = losses - cfg.nll_loss_coef * (policy / lengths)[0::2]
        return self.balanced(losses.sum(), routings, batch, pair_sums(margins))
