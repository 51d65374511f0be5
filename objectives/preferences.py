"""Learning from pairs of a chosen and a rejected answer: DPO, IPO and reward models."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import Example, collate, per_example
from data.examples import Converter, example_dataset
from data.order import Batch, Dataset
from engine.means import Sums
from model import Model
from objectives.base import Objective
from objectives.judge import last_token, logprobs
from utils import UserError, say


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


def chosen_minus_rejected(values: Tensor) -> Tensor:
    return values[0::2] - values[1::2]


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
        self.reference = self.reference_model()

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        cfg, lengths = self.config.dpo, batch.extra["lengths"]
        with torch.no_grad():
            reference = per_example(logprobs(self.reference, batch)[0], batch)
        tokens, routings = logprobs(model, batch)
        policy = per_example(tokens, batch)
        gain = policy - reference
        margins = cfg.beta * chosen_minus_rejected(gain)
        if cfg.ipo:
            losses = (chosen_minus_rejected(gain / lengths) - 1 / (2 * cfg.beta)) ** 2
        else:
            losses = -(1 - cfg.label_smoothing) * F.logsigmoid(margins) - cfg.label_smoothing * F.logsigmoid(-margins)
        losses = losses - cfg.nll_loss_coef * (policy / lengths)[0::2]
        return self.balanced(losses.sum(), routings, batch, pair_sums(margins))


def scores(model: nn.Module, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    """A reward model's score for each example that `last_token` prepared."""
    values, routings = model(**batch.inputs | {"targets": None})
    return per_example(values[:, 0].float(), batch), routings


def score_examples(model: Model, examples: list[Example]) -> list[float]:
    context, device = model.arch.block_size, model.head_weight.device
    if (longest := max(len(example.ids) for example in examples)) > context:
        if model.arch.positions == "learned":
            raise UserError(f"a text of {longest} tokens exceeds the reward model's {context} positions; shorten it")
        warnings.warn(f"the reward model was trained on {context} positions, and is scoring longer text", stacklevel=1)
    batch = collate([last_token(example) for example in examples])
    return scores(model, batch.to(device))[0].tolist()


class Reward(Pairs):
    """The Bradley-Terry loss on the scores at each side's last token."""

    section = "reward"
    reward_head = True
    notes_folder = "margins"

    def attach(self, model: Model) -> None:
        if not self.config.downscale_weight or self.launch.origin:
            return
        if self.run.start and self.run.start.arch.reward_head:
            say("note: reward.downscale_weight does nothing, as the starting model has its score head already")
        else:
            model.get_parameter("score.weight").detach().mul_(0.1)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        values, routings = scores(model, batch)
        self.margins = chosen_minus_rejected(values)
        return self.balanced(-F.logsigmoid(self.margins).sum(), routings, batch, pair_sums(self.margins))

    def score(self, rows: list) -> Sums:
        sums = super().score(rows)
        if self.config.save_delta_scores:
            for (_, about), margin in zip(rows, self.margins.tolist(), strict=True):
                self.notes.append({"row": about["where"], "margin": margin})
        return sums
