"""Generate text, or chat.

python sample.py out_dir=RUN prompt="ROMEO:" max_new_tokens=200
python sample.py init_from=gpt2 prompt="The answer is"
python sample.py out_dir=CHAT_RUN                     a conversation: one message per line, Ctrl-D ends it
"""

import utils  # first, because it imports torch the quick way

# isort: split
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data.tokenizer import IMAGE, Tokenizer
from model import Model
from options import DeviceOptions, SamplingOptions, parse_options
from trainer_config import Files, Size
from utils import UserError, autocast, printable, require, warn

SKIPPED_EDIT = "Model.forward does more than `features` and `logits`, which sampling and exports call; edit those"


class KVCache(dict):
    """What one depth remembers, by name, of up to `length` positions. It is allocated once."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.seen = 0

    def extend(self, name: str, new: Tensor) -> Tensor:
        """Store `new` (B, H, T, ...) at its positions, and return all so far."""
        B, H, T, *rest = new.shape
        if name not in self:
            self[name] = new.new_empty(B, H, self.length, *rest)
        self[name][:, :, self.seen : self.seen + T] = new
        return self[name][:, :, : self.seen + T]


def new_cache(model: Model, length: int) -> list[KVCache]:
    """One for each depth, and the last for the embedding."""
    return [KVCache(length) for _ in range(model.arch.n_layer + 1)]


def keep_rows(cache: list[KVCache], rows: Tensor) -> None:
    for layer in cache:
        layer |= {name: value[rows] for name, value in layer.items()}


class Sampling(NamedTuple):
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
    images: Any = None,
) -> Iterator[tuple]:
    """After each new position: every row's new tokens so far, and their log-probabilities at the temperature.

    Each row draws from its own seed, so its text does not depend on the rest of the batch.
    """
    weight, context = model.head_weight, model.arch.block_size
    device = weight.device
    rows = list(range(len(prompts)))  # those that go on
    tokens: list[list[int]] = [[] for _ in rows]
    logprobs: list[list[float]] = [[] for _ in rows]
    generators = [random.Random(seed) for seed in seeds]
    window, seen = context, 0
    for _ in range(sampling.max_new_tokens):
        if seen in (0, context):  # read the prompt; once the context is full, read its newer half again
            windows = [(*prompts[row], *tokens[row])[-window:] for row in rows]
            distinct = list(dict.fromkeys(windows)) if images is None else windows  # a group's prompt is read once
            ids, positions = left_pad(distinct, device)
            padded = len(set(map(len, distinct))) > 1
            cache = new_cache(model, min(context, ids.shape[1] + sampling.max_new_tokens))
            seen, window = 0, max(1, context // 2)
        hidden, _ = model.features(ids, positions if padded else None, cache, images)
        if len(hidden) < len(rows):
            places = torch.tensor([distinct.index(text) for text in windows], device=device)
            hidden, positions = hidden[places, -1:], positions[places]
            keep_rows(cache, places)
        with torch.autocast(device.type, enabled=False):  # GPT-2's logits, near -100, need float32
            logits = model.logits(hidden[:, -1].to(weight.dtype)).float()
        seen, images = seen + ids.shape[1], None
        ids = choose(logits, sampling, torch.tensor([[generators[row].random()] for row in rows], device=device))
        chances = (logits / (sampling.temperature or 1)).log_softmax(-1).gather(1, ids)
        for row, [token], [logprob] in zip(rows, ids.tolist(), chances.tolist(), strict=True):
            tokens[row].append(token)
            logprobs[row].append(logprob)
        yield tokens, logprobs
        positions = positions[:, -1:] + 1
        going = [index for index, row in enumerate(rows) if tokens[row][-1] not in sampling.stop]
        if not going:
            return
        if len(going) < len(rows):
            rows, places = [rows[index] for index in going], torch.tensor(going, device=device)
            ids, positions = ids[places], positions[places]
            keep_rows(cache, places)


def complete(*arguments: Any) -> tuple:
    """What `generate` ends with."""
    *_, finished = generate(*arguments)
    return finished


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a generation."""
    return require("data.chat:Chat")(tokenizer).stop_ids if tokenizer.spec.get("chat_template") else tokenizer.end_ids


def stream_text(
    model: Model, tokenizer: Tokenizer, prompt: list[int], how: SamplingOptions, images: Any = None
) -> Iterator[str]:
    """New text, piece by piece, until an end token. A character split over several tokens comes out whole."""
    if max(prompt) >= model.arch.vocab_size:  # as nanoGPT's models have no end token
        raise UserError("this model has no token to begin with; give it a prompt")
    stop = stop_ids(tokenizer)
    suppress = [tokenizer.added[IMAGE]] if model.vision else []
    sampling = Sampling(how.max_new_tokens, tokenizer.size, how.temperature, how.top_k, how.top_p, stop, suppress)
    ids = [*prompt]  # how a token is written may depend on those before it
    shown = len(tokenizer.decode(ids).rstrip("\ufffd"))
    for [tokens], _ in generate(model, [prompt], sampling, [how.seed], images):
        if tokens[-1] not in stop:
            ids.append(tokens[-1])
        text = tokenizer.decode(ids).rstrip("\ufffd")
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids)[shown:]


def choose_chat(model: Model, tokenizer: Tokenizer, how: SamplingOptions) -> Any:
    """The Chat that makes prompts, if the model is to answer and not to continue a text."""
    if model.arch.reward_head:
        raise UserError(f"this is a reward model; score text with {utils.command('evaluate')} score=FILE")
    chats = tokenizer.spec.get("chat_template") if how.chat is None else how.chat
    return require("data.chat:Chat")(tokenizer) if chats else None


class Options(SamplingOptions, DeviceOptions):
    """The keys of this command."""

    prompt: str | None = None  # the text to continue, or the message to answer
    num_samples: Size = 1  # how many texts to write
    system: str | None = None  # a chat's system message
    image: Files = []  # a picture to show a model that was trained with images


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    model, tokenizer, device, dtype = options.load()
    template = choose_chat(model, tokenizer, options)
    if options.image and not model.arch.vision:
        raise UserError("this model was not trained with images; drop image=")
    if options.system and not template:
        raise UserError("system needs a chat; set chat=true, or drop it")
    with autocast(device, dtype):
        if forward_does_more(model):
            warn(SKIPPED_EDIT)

    def write(ids: list[int]) -> str:
        images = None
        if options.image:
            ids, images = require("data.images:with_images")(ids, options.image, tokenizer, model.arch, device)
        written = ""
        with autocast(device, dtype):
            for piece in stream_text(model, tokenizer, ids, options, images):
                print(printable(piece), end="", flush=True)
                written += piece
        print()
        return written

    def opening(text: str) -> str:
        return text if IMAGE in text else IMAGE * len(options.image) + text

    messages = [{"role": "system", "content": options.system}] if options.system else []
    if template and options.prompt is None:
        while (line := ask()) is not None:
            asked = [*messages, {"role": "user", "content": line if len(messages) > 1 else opening(line)}]
            try:
                messages = [*asked, {"role": "assistant", "content": write(template.prompt(asked))}]
            except UserError as error:  # one odd message should not end the conversation
                print(printable(f"error: {error}"), file=sys.stderr)
        return
    text = opening(options.prompt or "")
    ids = template.prompt([*messages, {"role": "user", "content": text}]) if template else tokenizer.prompt_ids(text)
    for index in range(options.num_samples):
        if index:
            print("----")
        print("" if template else printable(text), end="")
        write(ids)
        options.seed += 1


def ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


if __name__ == "__main__":
    utils.run_command(main)
