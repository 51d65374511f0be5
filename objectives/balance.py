"""The auxiliary loss that spreads tokens over a model's experts, which every objective adds to its own."""

import torch
from torch import Tensor

from data.order import Batch
from engine.means import Sums


def auxiliary_loss(routings: list[Tensor], batch: Batch, top_k: int) -> tuple[Tensor, Sums]:
    """Summed over `batch.count`, as the objective's loss is, and the sums that log it and each expert's load.

    The loss is the Switch Transformer's: experts x sum(share of tokens x mean probability), averaged over depth.
    It is 1 when even. Taking it per sequence keeps the gradient the same however a step is split.
    """
    rows, width = batch.inputs["ids"].shape
    probs = torch.stack(routings, 1)  # (tokens, depth, experts)
    sequence = batch.extra.get("sequence", torch.arange(rows * width, device=probs.device) // width)  # of each token
    shares = batch.extra.get("shares", probs.new_full([rows], width))
    sent = torch.zeros_like(probs).scatter_(2, probs.topk(top_k).indices, 1.0)
    empty = probs.new_zeros(len(shares) + 1, *probs.shape[1:])  # the last sequence is the padding
    load, mass = (empty.index_add(0, sequence, values)[:-1] for values in (sent, probs))
    lengths = load[:, 0].sum(-1) / top_k
    unevenness = probs.shape[2] * (load * mass).sum(-1).mean(-1) / (top_k * lengths**2)
    loss = (unevenness * shares).sum()
    loads: Sums = {f"expert_load/{index}": (tokens, load.sum()) for index, tokens in enumerate(load.sum((0, 1)))}
    return loss, {"aux_loss": (loss.detach(), batch.count)} | loads
