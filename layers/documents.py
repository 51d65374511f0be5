"""Attention over documents that lie end to end in long rows, without a mask of T x T.

Plainly, each document goes through the model's own `attend`. A compiled run on a GPU uses FlexAttention, which needs
no look at the positions from the host, once engine/kernel_checks.py has seen the two agree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.trust import trusted

Attend = Callable[[Tensor, Tensor, Tensor, None, float], Tensor]  # model.py's
LONGEST_MASKED = {"cpu": 256, "other": 2048}  # up to these lengths a mask is quicker than a call for each document
TILE = 128


class Pieces(NamedTuple):
    """The batch's documents in order, as (how many in a row, their length).

    The tensor is on the host, and padded with zeros, so that the number of documents causes no recompile.
    """

    runs: Tensor

    def attend(self, plain: Attend, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if torch.compiler.is_compiling():  # as a decorator, this would make every run import the compiler
            return torch.compiler.disable(Pieces.attend)(self, plain, q, k, v, dropout)
        runs = self.runs[self.runs[:, 0] > 0]
        parts = [x.transpose(1, 2).flatten(0, 1).split(runs.prod(1).tolist()) for x in (q, k, v)]  # (tokens, H, D)
        outputs = []
        for shape, *pieces in zip(runs.tolist(), *parts, strict=True):
            query, key, value = (piece.unflatten(0, shape).transpose(1, 2) for piece in pieces)
            outputs.append(plain(query, key, value, None, dropout).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).unflatten(0, (len(q), -1)).transpose(1, 2)


def pieces(positions: Tensor) -> Pieces:
    is_start = positions.cpu() == 0
    is_start[:, 0] = True
    edges = F.pad(is_start.flatten().nonzero()[:, 0], (0, 1), value=positions.numel())
    lengths, counts = edges.diff().unique_consecutive(return_counts=True)  # padding is many documents of one token
    return Pieces(F.pad(torch.stack((counts, lengths), 1), (0, 0, 0, positions.numel() - len(counts))))


class Tiles(NamedTuple):
    """FlexAttention's list of the tiles of keys that each tile of queries has to look at."""

    block_mask: Any

    def attend(self, plain: Attend, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(q, k, v, block_mask=self.block_mask, enable_gqa=k.shape[1] < q.shape[1])  # type: ignore[return-value]


def tiles(positions: Tensor) -> Tiles:
    from torch.nn.attention.flex_attention import BlockMask

    length = positions.shape[1]
    first = (torch.arange(length, device=positions.device) - positions).clamp(min=0)  # key that each query sees
    first = F.pad(first, (0, -length % TILE), value=length - 1)
    first_tile = first.unflatten(1, (1, -1, TILE)).amin(-1) // TILE  # (B, 1, tiles), for all heads
    tile = torch.arange(first_tile.shape[2], device=positions.device)
    counts = (tile - first_tile + 1).int()
    listed = (first_tile[..., None] + tile).int() % len(tile)  # of which the first `counts` are used

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[row, query])

    return Tiles(BlockMask.from_kv_blocks(counts, listed, BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(length, length)))


def document_mask(index: Tensor, positions: Tensor, n_keys: int) -> Any:
    """(B, 1, T, keys), or what stands for it: the token at `index` sees itself and `positions` tokens before it."""
    if n_keys == index.shape[1]:  # none are cached
        if trusted.get("flex") == positions.device.type and torch.is_grad_enabled():  # only training is compiled
            return tiles(positions)
        if n_keys > LONGEST_MASKED["cpu" if positions.is_cpu else "other"]:
            return pieces(positions)
    keys = torch.arange(n_keys, device=index.device)
    first = index - positions
    return ((keys >= first[..., None]) & (keys <= index[..., None]))[:, None]
