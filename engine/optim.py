"""The optimisers, and their state as named tensors that any strategy can save and load."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from engine.parallel import first_row, local, sharded_like, whole
from engine.source import plain_name
from trainer_config import TrainerConfig
from utils import rank, world_size

MUON_BATCH = 1 << 25  # most numbers orthogonalised at once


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


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW, Muon or Lion, as each parameter group's `rule` says. It works on a rank's own shards."""

    # torch's decorator on this method imports the compiler, which takes as long as a small run does.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                getattr(self, group["rule"])(group, params)

    def buffers(self, params: list[Tensor], name: str) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = torch.zeros((), device=local(p).device) if name == "step" else torch.zeros_like(p)
        return [local(self.state[p][name]) for p in params]

    def adamw(self, group: dict[str, Any], params: list[Any]) -> None:
        means, squares, steps = (self.buffers(params, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            [local(p) for p in params], [local(p.grad) for p in params], means, squares, [], steps,
            fused=True, amsgrad=False, maximize=False, eps=1e-8,
            beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"], weight_decay=group["weight_decay"],
        )  # fmt: skip

    def lion(self, group: dict[str, Any], params: list[Any]) -> None:
        (beta1, beta2), lr = group["betas"], group["lr"]
        for p, mean in zip(params, self.buffers(params, "exp_avg"), strict=True):
            local(p).mul_(1 - lr * group["weight_decay"]).sub_(mean.lerp(local(p.grad), 1 - beta1).sign_(), alpha=lr)
            mean.lerp_(local(p.grad), 1 - beta2)

    def muon(self, group: dict[str, Any], params: list[Any]) -> None:
        """Nesterov momentum, orthogonalised. Matrices of one shape share their matrix products."""
        momentum, lr = group["momentum"], group["lr"]
        self.buffers(params, "momentum_buffer")
        for rows, columns in dict.fromkeys(p.shape for p in params):
            alike, size = [p for p in params if p.shape == (rows, columns)], max(1, MUON_BATCH // (rows * columns))
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                means = [self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - momentum) for p in batch]
                ahead = torch.stack([whole(p.grad.lerp(mean, momentum)) for p, mean in zip(batch, means, strict=True)])
                for p, update in zip(batch, orthogonalize(ahead, group["dtype"]), strict=True):
                    mine = update[first_row(p) :][: len(local(p))].to(local(p).device)
                    local(p).mul_(1 - lr * group["weight_decay"]).sub_(mine, alpha=lr * max(1, rows / columns) ** 0.5)


def build_optimizer(model: nn.Module, config: TrainerConfig, dtype: str) -> torch.optim.Optimizer:
    """Each group's `scale` is its rate as a multiple of the scheduled one."""
    cfg = config.training
    groups: dict[tuple[str, float, float], list[Tensor]] = {}
    for name, p in model.named_parameters():
        rule, rate = cfg.optimizer.replace("muon", "adamw"), cfg.learning_rate
        if name.startswith("embed_"):
            rate = cfg.embedding_lr or rate
        elif cfg.optimizer == "muon" and name.startswith("layers.") and "_proj." in name and p.ndim == 2:
            rule, rate = "muon", cfg.muon_lr
        if p.requires_grad:
            groups.setdefault((rule, rate, cfg.weight_decay if p.ndim > 1 else 0.0), []).append(p)
    params = [
        {"params": members, "rule": rule, "scale": rate / cfg.learning_rate, "weight_decay": decay}
        for (rule, rate, decay), members in groups.items()
    ]
    products = torch.bfloat16 if "bfloat16" in dtype else torch.float32
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "sgd": (torch.optim.SGD, {"momentum": cfg.momentum}),
        "adagrad": (torch.optim.Adagrad, {}),
        "adafactor": (torch.optim.Adafactor, {}),
    }
    ours = (Optimizer, {"betas": (cfg.beta1, cfg.beta2), "momentum": cfg.momentum, "dtype": products})
    kind, options = kinds.get(cfg.optimizer, ours)
    if config.parallel.strategy == "zero1" and world_size() > 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(params, kind, lr=cfg.learning_rate, **options)
    return kind(params, lr=cfg.learning_rate, **options)


def optimizer_shards(model: nn.Module, optimizer: Any) -> dict[str, Tensor]:
    """The state that this rank must save: what only it holds, and on rank 0 what all ranks hold."""
    inner, shards = getattr(optimizer, "optim", optimizer), {}  # ZeRO 1 wraps an optimiser of this rank's parameters
    for name, p in model.named_parameters():
        for kind, value in inner.state.get(p, {}).items():
            if inner is not optimizer or saves(value):
                shards[f"{name}/{kind}@{first_row(value)}"] = local(value)
    return shards


def model_shards(model: nn.Module, skip: frozenset[str]) -> dict[str, Tensor]:
    """The weights that this rank must save."""
    tensors = {name: tensor for name, tensor in model.named_parameters() if plain_name(name) not in skip}
    return {f"{name}@{first_row(p)}": local(p) for name, p in tensors.items() if saves(p)}


def saves(tensor: Any) -> bool:
    if not hasattr(tensor, "device_mesh"):
        return rank() == 0
    return len(local(tensor)) > 0 and not any(tensor.device_mesh.get_coordinate()[:-1])  # the first replica


def load_optimizer(model: nn.Module, optimizer: Any, saved: Mapping[str, Tensor]) -> None:
    inner, params = getattr(optimizer, "optim", optimizer), dict(model.named_parameters())
    mine = {p for group in inner.param_groups for p in group["params"]}
    for key in saved:
        name, _, kind = key.rpartition("/")
        if (p := params.get(name)) is not None and p in mine:
            value = saved[key]
            if value.ndim:
                inner.state[p][kind] = sharded_like(value.to(p.dtype), p)
            else:  # fused AdamW counts its steps on the device, and torch's optimisers on the host
                inner.state[p][kind] = value.to(local(p).device if isinstance(inner, Optimizer) else "cpu")
