"""A mixture of experts: each token goes through its top-k MLPs, weighted as in Mixtral."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainer_config import Architecture


class Experts(nn.Module):
    def __init__(self, arch: Architecture, make_mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.top_k = arch.experts_per_token
        self.gate = nn.Linear(arch.n_embd, arch.n_expert, bias=False)
        self.experts = nn.ModuleList(make_mlp() for _ in range(arch.n_expert))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output (B, T, C), and the router's probabilities (B x T, experts)."""
        tokens = x.flatten(0, 1)
        probs = self.gate(tokens).float().softmax(-1)
        shares, chosen = probs.topk(self.top_k)
        by_expert = chosen.flatten().argsort(stable=True)
        sizes = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        # An idle expert runs on no tokens, so it has a (zero) gradient and the ranks' collectives stay matched.
        inputs = tokens.repeat_interleave(self.top_k, 0)[by_expert].split(sizes)
        outputs = torch.cat([expert(part) for expert, part in zip(self.experts, inputs, strict=True)])
        outputs = outputs[by_expert.argsort()].unflatten(0, (-1, self.top_k))
        total = shares.sum(-1, keepdim=True)
        total = total.detach() if self.top_k == 1 else total  # a lone share is always 1, yet the router must learn
        mixed = (outputs * (shares / total)[..., None]).sum(1)
        return mixed.view(x.shape).to(x.dtype), probs


def balance(routings: list[Tensor], top_k: int, sequence: Tensor, n_sequences: int) -> tuple[Tensor, Tensor]:
    """Each sequence's load-balancing loss (1 when even), and the tokens sent to each expert (depth, experts).

    The loss is the Switch Transformer's: experts x sum(share of tokens x mean probability), averaged over depth.
    Taking it per sequence keeps the gradient the same however a step is split. `sequence` (B x T) numbers each
    token's sequence, and is `n_sequences` on padding.
    """
    probs = torch.stack(routings, 1)  # (tokens, depth, experts)
    sent = torch.zeros_like(probs).scatter_(2, probs.topk(top_k).indices, 1.0)
    load, mass = (t.new_zeros(n_sequences + 1, *t.shape[1:]).index_add(0, sequence, t)[:-1] for t in (sent, probs))
    lengths = load[:, 0].sum(-1) / top_k
    return probs.shape[2] * (load * mass).sum(-1).mean(-1) / (top_k * lengths**2), load.sum(0)
