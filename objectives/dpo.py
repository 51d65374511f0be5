"""DPO and IPO: raising the chosen answer above the rejected one, relative to the starting model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batch import per_example
from data.order import Batch, Dataset
from engine.means import Sums
from model import Model
from objectives.judge import logprobs
from objectives.pairs import Pairs, pair_sums
from objectives.reference import reference_model
from trainer_config import TrainerConfig
from utils import UserError


class Dpo(Pairs):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    section = "dpo"

    @classmethod
    def check_config(cls, config: TrainerConfig) -> None:
        super().check_config(config)
        if config.ipo and config.label_smoothing:
            raise UserError("the IPO loss has no label_smoothing; drop one")

    def load_data(self) -> Dataset:
        self.base = self.run.keep("base")
        return super().load_data()

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.reference = reference_model(model, self.base, self.config, self.device, self.dtype)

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
