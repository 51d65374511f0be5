"""A mixture of experts: each token goes through its top-k MLPs, weighted as in Mixtral."""

import torch
from torch import Tensor, nn


class Experts(nn.Module):
    """Stands in for a block's MLP. `gate` is the router, which scores the experts for each token."""

    def __init__(self, gate: nn.Linear, experts: list[nn.Module], top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate = gate
        self.experts = nn.ModuleList(experts)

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
