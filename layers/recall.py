"""A shortcut to what a small model is slow to learn: that text repeats itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Cache = dict[str, Tensor]


def run_codes(ids: Tensor, positions: Tensor, longest: int) -> Tensor:
    """Hashes (longest, B, T) of the last 1, 2, ... tokens. They do not reach back before a document's start."""
    codes = [ids + 1]
    while len(codes) < longest:
        earlier = F.pad(codes[-1][:, :-1], (1, 0)) * (positions > 0)
        codes.append((earlier * 1_000_003 + codes[0]) % (2**31 - 1))
    return torch.stack(codes)


def last_seen(codes: Tensor) -> Tensor:
    """For each place in the last dimension, the nearest earlier one with the same code, or -1."""
    in_order, places = codes.sort(dim=-1, stable=True)
    repeats = F.pad(in_order[..., 1:] == in_order[..., :-1], (1, 0))
    return torch.zeros_like(places).scatter(-1, places, torch.where(repeats, places.roll(1, -1), -1))


def recall(ids: Tensor, positions: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Find the longest run of tokens up to each position that its document has had before, at most `longest`.

    Returns the token that came next the last time, and the run's length. Both are (B, T), and a length may be 0.
    """
    index = torch.arange(ids.shape[1], device=ids.device)
    places = last_seen(run_codes(ids, positions, longest))
    found = places >= (index - positions).clamp(min=0)
    length = found.sum(0)
    place = places.gather(0, (length - 1).clamp(min=0)[None])[0]
    return ids.gather(1, place + 1), length


class Recall(nn.Module):
    """Tells each position what came next when its last tokens last occurred, as an induction head learns to.

    That token comes as its row of the head, which is the direction that makes it likelier.
    """

    def __init__(self, width: int, longest: int) -> None:
        super().__init__()
        self.longest = longest
        self.trust = nn.Parameter(torch.ones(longest + 1, width))  # in the recalled token, by the run's length
        self.mark = nn.Parameter(torch.zeros(longest + 1, width))  # tells the blocks that length

    def forward(self, ids: Tensor, positions: Tensor, head: Tensor, cache: Cache | None) -> Tensor:
        new, positions = ids.shape[1], positions.expand_as(ids)
        if cache and "ids" in cache:
            ids = torch.cat((cache["ids"], ids), dim=1)
            positions = torch.cat((cache["positions"], positions), dim=1)
        if cache is not None:
            cache["ids"], cache["positions"] = ids, positions
        token, length = (found[:, -new:] for found in recall(ids, positions, self.longest))
        row = F.layer_norm(F.embedding(token, head), head.shape[1:], eps=1e-2)  # the head starts at zero
        return row * F.embedding(length, self.trust) * (length > 0)[..., None] + F.embedding(length, self.mark)
