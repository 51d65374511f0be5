"""Generating through a transformers model's own cache, once it has been seen to give what the plain model does."""

import functools
import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utils import say

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@functools.cache  # so that it is said once
def note_uncached(family: str) -> None:
    say(f"note: {family}'s cache gives other results here, so it generates slowly, without", sys.stderr)


@dataclass
class Past:
    """What generation has read so far. Indexing it keeps those rows, and uses it up."""

    ids: Tensor
    positions: Tensor
    theirs: Any = None  # the model's own cache

    def __getitem__(self, rows: Tensor) -> "Past":
        if self.theirs is not None:
            self.theirs.reorder_cache(rows)
        return Past(self.ids[rows], self.positions[rows], self.theirs)

    def extended(self, ids: Tensor, positions: Tensor | None) -> "Past":
        seen = self.ids.shape[1]
        if positions is None:
            positions = torch.arange(seen, seen + ids.shape[1], device=ids.device).expand_as(ids)
        return Past(torch.cat((self.ids, ids), 1), torch.cat((self.positions, positions), 1), self.theirs)


class Decoder:
    """Some families' caches mistake padding on the left, or cannot drop a row. They read all again for each token."""

    def __init__(self, causal_lm: Any) -> None:
        self.family = type(causal_lm).__name__
        self.takes = inspect.signature(causal_lm.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.takes), "cache")
        self.works: dict[bool, bool] = {}  # by whether rows are padded

    def cached(self, model: Any, past: Past, new: int, padded: bool) -> Tensor:
        """The states of the last `new` tokens of `past`, which its cache then holds too."""
        inputs = {self.cache_name: past.theirs, "use_cache": True}
        if padded:
            from_the_end = torch.arange(past.ids.shape[1], device=past.ids.device).flip(0)
            inputs["attention_mask"] = (from_the_end <= past.positions[:, -1:]).long()
        if padded and "position_ids" in self.takes:
            inputs["position_ids"] = past.positions[:, -new:]
        hidden, output = model.run(past.ids[:, -new:], **inputs)
        past.theirs = output[self.cache_name]
        return hidden

    def agrees(self, model: Any, device: torch.device, padded: bool) -> bool:
        """Tries what generation does: read a prompt, pick rows, and read one more token."""
        ids = torch.arange(10, 28, device=device).view(2, 9) % model.arch.vocab_size
        positions = (torch.arange(9, device=device) - ids.new_tensor([[0], [6 * padded]])).clamp(min=0)
        rows = ids.new_tensor([1, 1, 0])
        expected = model.documents_apart(ids, positions)[rows, -1].float()
        try:
            past = Past(ids[:, :-1], positions[:, :-1])
            self.cached(model, past, 8, padded)
            past = past[rows].extended(ids[rows, -1:], positions[rows, -1:])
            found = self.cached(model, past, 1, padded)[:, -1]
        except Exception:  # each family fails in its own way
            return False
        is_exact = not torch.is_autocast_enabled(device.type)
        return bool((found - expected).norm() <= (1e-3 if is_exact else 0.1) * expected.norm())

    def next_states(self, model: Any, ids: Tensor, positions: Tensor | None, cache: dict[str, Past]) -> Tensor:
        """Rows come with `positions` if some are padded on the left."""
        padded = positions is not None
        if padded not in self.works:
            self.works[padded] = self.agrees(model, ids.device, padded)
        past = cache["past"] = cache.get("past", Past(ids[:, :0], ids[:, :0])).extended(ids, positions)
        if self.works[padded]:
            return self.cached(model, past, ids.shape[1], padded)
        note_uncached(self.family)
        return model.documents_apart(past.ids, past.positions)[:, -ids.shape[1] :]
