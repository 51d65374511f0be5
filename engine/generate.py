"""Sampling with a key-value cache, for one prompt or a batch of them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from layers.head import Logits, sampling_head
from model import Cache, Model
from utils import warn

SKIPPED_EDIT = "Model.forward does more than `features` and `logits`, which sampling and exports call; edit those"
checked: WeakSet[Model] = WeakSet()


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when a completion ends."""

    max_new_tokens: int
    n_ids: int  # the tokenizer's size: a model may have more rows than that
    temperature: float = 1.0  # 0: always the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    stop: Sequence[int] = ()  # a completion ends with one of these
    suppress: Sequence[int] = ()


def choose(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """One id per row of logits (B, V), given a uniform draw (B, 1) for each."""
    logits = logits[:, : sampling.n_ids]
    if sampling.suppress:
        logits = logits.index_fill(1, torch.tensor(sampling.suppress, device=logits.device), -torch.inf)
    if sampling.temperature < 1e-6:
        return logits.argmax(-1, keepdim=True)
    ids = None
    if sampling.top_k or sampling.top_p < 1:
        logits, ids = logits.topk(min(sampling.top_k or sampling.n_ids, logits.shape[1]))
    probs = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        probs = probs * (probs.cumsum(-1) - probs < sampling.top_p)
    total = probs.cumsum(-1)
    picked = torch.searchsorted(total, (1 - draws) * total[:, -1:])
    return picked if ids is None else ids.gather(1, picked)


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and positions. Each pad is a document of its own, which the real tokens do not see."""
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + list(row) for row in rows]
    positions = [[0] * (width - len(row)) + list(range(len(row))) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)


def rows_of(cache: list[Cache], places: Tensor) -> list[Cache]:
    """A copy with these rows. What is the start of a buffer with room to spare stays so."""
    copy = [{name: tensor[places] for name, tensor in layer.items() if f"{name} room" not in layer} for layer in cache]
    for old, new in zip(cache, copy, strict=True):
        new |= {name: new[f"{name} room"][:, :, : old[name].shape[2]] for name in old.keys() - new.keys()}
    return copy


@torch.no_grad()
def forward_does_more(model: Model) -> bool:
    """Whether an edit has put a part of the model where only training runs it."""
    if model.training or model.arch.reward_head:
        return False
    ids = torch.arange(min(2, model.arch.block_size), device=model.head_weight.device)[None] % model.arch.vocab_size
    return not torch.allclose(model(ids)[0], model.logits(model.features(ids)[0]), rtol=1e-2, atol=1e-3, equal_nan=True)


@torch.no_grad()
def generate(
    model: Model,
    prompts: list[list[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    images: tuple[Tensor, Tensor] | None = None,
) -> Iterator[list[tuple[int, int, float]]]:
    """For each new position: (row, token, its log-probability at the temperature) of every unfinished row.

    Each row draws from its own seed, so its text does not depend on the rest of the batch.
    """
    if model not in checked and forward_does_more(model):
        warn(SKIPPED_EDIT)
    checked.add(model)
    device, context = next(model.parameters()).device, model.arch.block_size
    head: Logits | None = None
    texts, rows = [list(prompt) for prompt in prompts], list(range(len(prompts)))
    generators = [random.Random(seed) for seed in seeds]
    window = context
    cache, seen = model.new_cache(), 0
    for _ in range(sampling.max_new_tokens):
        if seen in (0, context):  # read the prompt; once the context is full, read its newer half again
            windows = [tuple(texts[row][-window:]) for row in rows]
            distinct = list(dict.fromkeys(windows)) if images is None else windows  # a group's prompt is read once
            ids, positions = left_pad(distinct, device)
            padded = len(set(map(len, distinct))) > 1
            cache, seen, window = model.new_cache(), 0, max(1, context // 2)
        hidden, _ = model.features(ids, positions if padded else None, cache, images)
        if len(hidden) < len(rows):
            places = torch.tensor([distinct.index(text) for text in windows], device=device)
            hidden, positions, cache = hidden[places, -1:], positions[places], rows_of(cache, places)
        head = head or sampling_head(model.logits, hidden)
        logits = head(hidden[:, -1]).float()
        seen, images = seen + ids.shape[1], None
        ids = choose(logits, sampling, torch.tensor([[generators[row].random()] for row in rows], device=device))
        logprobs = (logits / (sampling.temperature or 1)).log_softmax(-1).gather(1, ids)
        step = list(zip(rows, ids[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True))
        yield step
        for row, token, _ in step:
            texts[row].append(token)
        positions = positions[:, -1:] + 1
        going = [index for index, (_, token, _) in enumerate(step) if token not in sampling.stop]
        if not going:
            return
        if len(going) < len(rows):
            rows, places = [rows[index] for index in going], torch.tensor(going, device=device)
            ids, positions, cache = ids[places], positions[places], rows_of(cache, places)


def complete(
    model: Model,
    prompts: list[list[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    images: tuple[Tensor, Tensor] | None = None,
) -> tuple[list[list[int]], list[list[float]]]:
    """Each prompt's new tokens, and their log-probabilities."""
    tokens: list[list[int]] = [[] for _ in prompts]
    logprobs: list[list[float]] = [[] for _ in prompts]
    for step in generate(model, prompts, sampling, seeds, images):
        for row, token, logprob in step:
            tokens[row].append(token)
            logprobs[row].append(logprob)
    return tokens, logprobs
