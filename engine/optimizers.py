"""The optimisers besides those of optim.py. To add one, write a torch.optim.Optimizer and name it in OPTIMIZERS.

train.py sets each group's `lr` before every step. An optimiser's `state_dict()` is saved and resumed.
"""

import torch

from engine.choices import Choices
from optim import quick_start


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a moving mean of the gradient (Chen et al., 2023)."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                mean = self.state[weight]["exp_avg"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(mean.lerp(weight.grad, 1 - beta1).sign(), alpha=group["lr"])
                mean.lerp_(weight.grad, 1 - beta2)


# By name, a function of optim.py's parameter groups and the `training` section.
OPTIMIZERS = Choices(
    "optimizer",
    {
        "lion": lambda groups, cfg: quick_start(Lion)(groups, {"betas": (cfg.beta1, cfg.beta2)}),
        "sgd": lambda groups, cfg: torch.optim.SGD(groups, cfg.learning_rate, cfg.momentum),
        "adagrad": lambda groups, cfg: torch.optim.Adagrad(groups, cfg.learning_rate),
        "adafactor": lambda groups, cfg: torch.optim.Adafactor(groups, cfg.learning_rate),
    },
)
