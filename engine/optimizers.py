"""The optimisers besides train.py's AdamW. To add one, write a torch.optim.Optimizer and name it in OPTIMIZERS.

train.py sets each group's `lr` before every step. Whatever else an optimiser keeps is saved and resumed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from engine.shared_work import ranks_sharing, share_out
from engine.table import step_table
from engine.torch_private import local, quick_start
from trainer_config import TrainingConfig

Groups = list[dict[str, Any]]  # from train.py's parameter_groups
MUON_BATCH = 1 << 25  # most numbers orthogonalised at once


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a moving mean of the gradient (Chen et al., 2023)."""

    def __init__(self, groups: Groups, lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                if "exp_avg" not in self.state[p]:
                    self.state[p]["exp_avg"] = torch.zeros_like(p)
                weight, grad, mean = local(p), local(p.grad), local(self.state[p]["exp_avg"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(mean.lerp(grad, 1 - beta1).sign_(), alpha=group["lr"])
                mean.lerp_(grad, 1 - beta2)


def orthogonalize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each matrix in x (N, rows, columns) toward 1.

    Five Newton-Schulz steps, with the coefficients of Jordan et al., "Muon" (2024).
    """
    tall = x.shape[1] > x.shape[2]
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.mT if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for the hidden matrices, Adagrad for an n-gram table, and AdamW for the rest."""

    def __init__(self, groups: Groups, cfg: TrainingConfig) -> None:
        own: dict[str, Any] = {"hidden": {"lr": cfg.muon_lr, "lr_scale": cfg.muon_lr / cfg.learning_rate}}
        if cfg.ngram_lr:  # its steps are bounded anyway, and its gradient may be sparse
            own["n-grams"] = {"lr": cfg.ngram_lr, "lr_scale": cfg.ngram_lr / cfg.learning_rate, "clipped": False}
        groups = [group | own.get(group["name"], {}) for group in groups]
        self.by_rows = bool(cfg.ngram_lr)
        betas = (cfg.beta1, cfg.beta2)
        super().__init__(groups, {"lr": cfg.learning_rate, "betas": betas, "momentum": cfg.momentum, "fused": True})
        self.dtype = torch.bfloat16 if "bfloat16" in cfg.dtype else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if params and group["name"] == "hidden":
                self.step_muon(group, params)
            elif params and group["name"] == "n-grams" and self.by_rows:
                step_table(params[0], self.state[params[0]], group["lr"])
            elif params:
                self.step_adamw(group, params)

    def step_muon(self, group: dict[str, Any], params: list[Any]) -> None:
        """Matrices of one shape share their matrix products. Each is worked on by one rank, for all."""
        work = partial(orthogonalize, dtype=self.dtype)
        ranks = 1 if group.get("partitioned") else ranks_sharing(params[0])
        for rows, columns in dict.fromkeys(p.shape for p in params):
            alike = [p for p in params if p.shape == (rows, columns)]
            size = ranks * max(1, MUON_BATCH // (ranks * rows * columns))
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                directions = torch.stack([self.nesterov(p, group["momentum"]) for p in batch])
                updates = work(directions) if ranks == 1 else share_out(work, directions, like=batch[0])
                for p, update in zip(batch, updates, strict=True):
                    weight = local(p)
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)

    def nesterov(self, p: Any, momentum: float) -> Tensor:
        """Update the momentum, and return the direction of this rank's rows."""
        if "momentum_buffer" not in self.state[p]:
            self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        grad = local(p.grad)
        return grad.lerp(local(self.state[p]["momentum_buffer"]).lerp_(grad, 1 - momentum), momentum)

    def step_adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        for p in params:
            if not self.state[p]:
                step = torch.zeros((), device=local(p).device)
                self.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        adamw(
            params=[local(p) for p in params],
            grads=[local(p.grad) for p in params],
            exp_avgs=[local(self.state[p]["exp_avg"]) for p in params],
            exp_avg_sqs=[local(self.state[p]["exp_avg_sq"]) for p in params],
            max_exp_avg_sqs=[],
            state_steps=[self.state[p]["step"] for p in params],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


OPTIMIZERS: dict[str, Callable[[Groups, TrainingConfig], torch.optim.Optimizer]] = {
    "muon": quick_start(Muon),
    "lion": lambda groups, cfg: quick_start(Lion)(groups, cfg.learning_rate, (cfg.beta1, cfg.beta2)),
    "sgd": lambda groups, cfg: torch.optim.SGD(groups, cfg.learning_rate, cfg.momentum),
    "adagrad": lambda groups, cfg: torch.optim.Adagrad(groups, cfg.learning_rate),
    "adafactor": lambda groups, cfg: torch.optim.Adafactor(groups, cfg.learning_rate),
}
