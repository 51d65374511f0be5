"""Text from a model, piece by piece."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from data.tokenizer import IMAGE, Tokenizer
from engine.generate import Sampling, generate
from model import Model


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a generation."""
    if not tokenizer.spec.get("chat_template"):
        return tokenizer.end_ids
    from data.chat import Chat

    return Chat(tokenizer).stop_ids


def stream_text(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    length: int,
    seed: int,
    images: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Iterator[str]:
    """New text, piece by piece, until an end token. A character split over several tokens comes out whole."""
    stop = stop_ids(tokenizer)
    suppress = [tokenizer.added[IMAGE]] if model.vision else []
    sampling = Sampling(length, tokenizer.size, stop=stop, suppress=suppress, **options)
    ids = prompt[-4:]  # some decoders treat a text's first token differently
    shown = len(tokenizer.decode(ids))
    for ((_, token, _),) in generate(model, [prompt], sampling, [seed], images):
        if token not in stop:
            ids.append(token)
        text = tokenizer.decode(ids).rstrip("\ufffd")
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids)[shown:]
