"""The auxiliary loss that spreads tokens over a model's experts, which every objective adds to its own."""

import torch
from torch import Tensor

from data.order import Batch
from engine.means import Sums


def auxiliary_loss(routings: list[Tensor], batch: Batch, top_k: int) -> tuple[Tensor, Sums]:
    """Summed over `batch.count`, as the objective's loss is, and the sums that log it and each expert's load."""
    rows, width = batch.inputs["ids"].shape
    device = routings[0].device
    sequence = batch.extra.get("sequence", torch.arange(rows, device=device).repeat_interleave(width))
    shares = batch.extra.get("shares", torch.full((rows,), float(width), device=device))
    unevenness, load = balance(routings, top_k, sequence, len(shares))
    loss = (unevenness * shares).sum()
    sums: Sums = {"aux_loss": (loss.detach(), batch.count)}
    for index, tokens in enumerate(load.sum(0)):
        sums[f"expert_load/{index}"] = (tokens, load.sum())
    return loss, sums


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
