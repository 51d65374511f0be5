"""Learning from pairs of a chosen and a rejected answer: DPO and reward models."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import Batch, Example, collate, per_example
from data.examples import Converter, example_dataset
from data.order import Dataset
from engine.build import reference_model
from engine.metrics import Sums
from model import Model
from objectives.base import Objective
from objectives.judge import logprobs
from utils import UserError, gather


class Pairs(Objective):
    def load_data(self) -> Dataset:
        converter = Converter(self.config, self.tokenizer)
        return example_dataset(self.config, self.sources, converter, converter.pair)

    def prepare(self, example: Example) -> Example:
        return example

    def collate(self, rows: list[Any]) -> Batch:
        """Examples alternate: chosen, rejected, chosen, ..."""
        examples = [self.prepare(example) for pair, _ in rows for example in pair]
        batch = collate(examples, self.config.training.block_size * self.config.data.pack)
        batch.count, batch.extra["lengths"] = len(rows), batch.extra["shares"]
        batch.extra["shares"] = torch.full((len(examples),), 0.5)
        return batch


def pair_sums(margins: Tensor) -> Sums:
    return {"margin": (margins.detach().sum(), len(margins)), "accuracy": ((margins > 0).sum(), len(margins))}


class Dpo(Pairs):
    def load_data(self) -> Dataset:
        self.run.keep("base")
        return super().load_data()

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.reference = reference_model(self.run, model, self.device, self.dtype)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        cfg, lengths = self.config.dpo, batch.extra["lengths"]
        with torch.no_grad():
            reference = per_example(logprobs(self.reference, batch)[0], batch)
        tokens, routings = logprobs(model, batch)
        policy = per_example(tokens, batch)
        gain = policy - reference
        margins = cfg.beta * (gain[0::2] - gain[1::2])
        if cfg.ipo:
            losses = ((gain / lengths)[0::2] - (gain / lengths)[1::2] - 1 / (2 * cfg.beta)) ** 2
        else:
            losses = -(1 - cfg.label_smoothing) * F.logsigmoid(margins) - cfg.label_smoothing * F.logsigmoid(-margins)
        losses = losses - cfg.nll_loss_coef * (policy / lengths)[0::2]
        return self.balanced(losses.sum(), routings, batch, pair_sums(margins))


def last_token(example: Example) -> Example:
    """Collating takes the last id as a target only. Here it is an input, and its position is the one read."""
    return Example(np.append(example.ids, 0), np.append(np.zeros(len(example.ids)), 1))


def scores(model: nn.Module, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    """A reward model's score for each example that `last_token` prepared."""
    values, routings = model(
        batch.inputs["ids"], positions=batch.inputs.get("positions"), select=batch.inputs["select"]
    )
    return per_example(values[:, 0].float(), batch), routings


def score_examples(model: Model, examples: list[Example]) -> list[float]:
    context, device = model.arch.block_size, model.embed_tokens.weight.device
    if (longest := max(len(example.ids) for example in examples)) > context:
        if model.arch.positions == "learned":
            raise UserError(f"a text of {longest} tokens exceeds the reward model's {context} positions; shorten it")
        warnings.warn(f"the reward model was trained on {context} positions, and is scoring longer text", stacklevel=1)
    batch = collate([last_token(example) for example in examples])
    return scores(model, batch.to(device))[0].tolist()


class Reward(Pairs):
    def prepare(self, example: Example) -> Example:
        return last_token(example)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        values, routings = scores(model, batch)
        self.margins = values[0::2] - values[1::2]
        return self.balanced(-F.logsigmoid(self.margins).sum(), routings, batch, pair_sums(self.margins))

    def score(self, rows: list[Any]) -> Sums:
        sums = super().score(rows)
        self.seen += [
            {"row": about["where"], "margin": margin}
            for (_, about), margin in zip(rows, self.margins.tolist(), strict=True)
        ]
        return sums

    def evaluate(self, step: int) -> dict[str, float]:
        self.seen: list[dict[str, Any]] = []
        results = super().evaluate(step)
        if self.config.reward.save_delta_scores:
            self.write_rows("margins", step, [row for rows in gather(self.seen) for row in rows])
        return results
