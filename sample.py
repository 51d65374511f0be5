"""Generate text, or chat.

python sample.py out_dir=RUN prompt="ROMEO:" max_new_tokens=200
python sample.py init_from=gpt2 prompt="The answer is"
python sample.py out_dir=CHAT_RUN                     a conversation: one message per line, Ctrl-D ends it
"""

import utils  # first, because it imports torch the quick way

# isort: split
import sys
from pathlib import Path

import numpy as np
import torch

from data.chat import Chat
from data.images import expand, load_pixels
from data.messages import Messages
from data.tokenizer import IMAGE
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.hardware import autocast, pick_device, pick_dtype, tune
from engine.options import DeviceOptions, SamplingOptions, parse_options
from engine.writing import stream_text
from trainer_config import Files, key
from utils import UserError, printable


class Options(SamplingOptions, DeviceOptions):
    """The keys of this command."""

    prompt: str | None = key(None, "the text to continue, or the message to answer")
    num_samples: int = key(1, "how many texts to write", ge=1)
    system: str | None = key(None, "a chat's system message")
    image: Files = key([], "a picture to show a model that was trained with images")


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    source, device = options.open(), pick_device(options.device)
    dtype, tokenizer = pick_dtype(options.dtype, device), model_tokenizer(source.name, source.folder)
    chat = bool(tokenizer.spec.get("chat_template")) if options.chat is None else options.chat
    if source.arch.reward_head:
        raise UserError(f"{source.name} is a reward model; score text with {utils.command('evaluate')} score=FILE")
    if options.image and not source.arch.vision:
        raise UserError(f"{source.name} was not trained with images; drop image=")
    if options.system and not chat:
        raise UserError("system needs a chat; set chat=true, or drop it")
    tune(device)
    model = load_model(source, device, dtype)
    pixels = load_pixels([Path(name) for name in options.image], source.arch).to(device) if options.image else None

    def write(ids: list[int], seed: int) -> str:
        images = None
        if pixels is not None:
            if ids.count(tokenizer.added[IMAGE]) != len(pixels):
                raise UserError(f"the prompt needs one {IMAGE} for each image")
            ids = [ids[index] for index in expand(np.array(ids), tokenizer.added[IMAGE], source.arch.patches)]
            if len(ids) > source.arch.block_size:
                raise UserError(
                    f"the images and text take {len(ids)} of {source.arch.block_size} positions; shorten the text"
                )
            images = (pixels, (torch.tensor(ids, device=device) == tokenizer.added[IMAGE]).nonzero()[:, 0])
        pieces, sampling = [], options.model_dump(include={"temperature", "top_k", "top_p"})
        with torch.inference_mode(), autocast(device, dtype):
            for piece in stream_text(model, tokenizer, ids, options.max_new_tokens, seed, images, **sampling):
                print(printable(piece), end="", flush=True)
                pieces.append(piece)
        print()
        return "".join(pieces)

    def opening(text: str) -> str:
        return text if IMAGE in text else IMAGE * len(options.image) + text

    messages: Messages = [{"role": "system", "content": options.system}] if options.system else []
    if chat and options.prompt is None:
        while (line := ask()) is not None:
            asked = [*messages, {"role": "user", "content": line if len(messages) > 1 else opening(line)}]
            try:
                messages = [
                    *asked,
                    {"role": "assistant", "content": write(Chat(tokenizer).prompt(asked), options.seed)},
                ]
            except UserError as error:  # one odd message should not end the conversation
                print(printable(f"error: {error}"), file=sys.stderr)
        return
    text = opening(options.prompt or "")
    ids = Chat(tokenizer).prompt([*messages, {"role": "user", "content": text}]) if chat else tokenizer.prompt_ids(text)
    for index in range(options.num_samples):
        if index:
            print("----")
        print("" if chat else printable(text), end="")
        write(ids, options.seed + index)


def ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


if __name__ == "__main__":
    utils.run_command(main)
