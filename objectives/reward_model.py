"""Reward models: one score for a whole conversation, trained to rank the chosen answer first."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import Example, collate, per_example
from data.order import Batch
from engine.means import Sums
from model import Model
from objectives.dpo import Pairs, pair_sums
from objectives.judge import last_token
from utils import UserError, say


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
        super().attach(model)
        if not self.config.downscale_weight or self.launch.origin:
            return
        if self.run.start and self.run.start.arch.reward_head:
            say("note: reward.downscale_weight does nothing, as the starting model has its score head already")
        else:
            with torch.no_grad():
                model.get_parameter("score.weight").mul_(0.1)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        values, routings = scores(model, batch)
        self.margins = values[0::2] - values[1::2]
        return self.balanced(-F.logsigmoid(self.margins).sum(), routings, batch, pair_sums(self.margins))

    def score(self, rows: list) -> Sums:
        sums = super().score(rows)
        if self.config.save_delta_scores:
            for (_, about), margin in zip(rows, self.margins.tolist(), strict=True):
                self.notes.append({"row": about["where"], "margin": margin})
        return sums
