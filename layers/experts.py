"""A mixture of experts: each token goes through its top-k MLPs, weighted as in Mixtral."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.trust import trusted


class Experts(nn.Module):
    """Stands in for a block's MLP. `gate` is the router, which scores the experts for each token."""

    def __init__(self, arch: Any, name: str, linear: Callable, mlp: Callable) -> None:
        super().__init__()
        self.top_k = arch.experts_per_token
        self.gate = linear(arch, arch.n_embd, arch.n_expert, name=f"{name}.gate")
        self.gate.is_router = True  # which Muon leaves to AdamW
        self.experts = nn.ModuleList(mlp(arch, f"{name}.experts.{index}") for index in range(arch.n_expert))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output (B, T, C), and the router's probabilities (B x T, experts)."""
        tokens = x.flatten(0, 1)
        probs = self.gate(tokens).float().softmax(-1)
        shares, chosen = probs.topk(self.top_k)
        owners, by_expert = chosen.flatten().sort(stable=True)
        inputs = tokens.repeat_interleave(self.top_k, 0)[by_expert]
        run = self.grouped if trusted.get("grouped") == x.device.type else self.in_turn
        outputs = run(inputs, owners)[by_expert.argsort()].unflatten(0, (-1, self.top_k))
        total = shares.sum(-1, keepdim=True)
        total = total.detach() if self.top_k == 1 else total  # a lone share is always 1, yet the router must learn
        mixed = (outputs * (shares / total)[..., None]).sum(1)
        return mixed.view(x.shape).to(x.dtype), probs

    def in_turn(self, inputs: Tensor, owners: Tensor) -> Tensor:
        """An idle expert runs on no tokens, so it has a (zero) gradient and the ranks' collectives stay matched."""
        sizes = owners.bincount(minlength=len(self.experts)).tolist()
        return torch.cat([expert(part) for expert, part in zip(self.experts, inputs.split(sizes), strict=True)])

    def grouped(self, inputs: Tensor, owners: Tensor) -> Tensor:
        """The MLP's own forward, once for all tokens, so that the host need not wait to learn who got how many."""
        numbers = torch.arange(len(self.experts), device=owners.device)
        ends = (owners[:, None] <= numbers).sum(0, dtype=torch.int32)
        return type(self.experts[0]).forward(AllExperts(self.experts, owners, ends), inputs)  # type: ignore[arg-type]


@dataclass
class AllExperts:
    """Passes for one expert, each of whose linear layers is that of whichever expert owns the row."""

    all_experts: nn.ModuleList
    row_owners: Tensor
    group_ends: Tensor

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.all_experts[0], name)
        if type(value) is not nn.Linear:
            return value
        layers = [getattr(expert, name) for expert in self.all_experts]
        return partial(grouped_linear, layers, self.row_owners, self.group_ends)


def grouped_linear(layers: list[nn.Linear], owners: Tensor, ends: Tensor, x: Tensor) -> Tensor:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    weights = torch.stack([layer.weight.to(dtype) for layer in layers])
    y = F.grouped_mm(x.to(dtype), weights.mT, offs=ends)
    if layers[0].bias is None:
        return y
    biases = torch.stack([layer.bias for layer in layers]).float()  # their gradients are sums over all tokens
    return y + biases[owners].to(dtype)
