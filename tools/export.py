"""Write a folder that transformers loads.

python -m tools.export out_dir=RUN to=FOLDER                 the model, with any adapter merged in
python -m tools.export out_dir=RUN to=FOLDER adapter=true    only the adapter, for peft
"""

import shutil
import tempfile
from pathlib import Path
from typing import Literal

import torch

from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.options import ModelOptions, parse_options
from engine.writing import stop_ids
from hf.export_adapter import save_adapter
from hf.export_model import save_model, with_room_for
from hf.export_tokenizer import convert_tokenizer, save_processor
from hf.stock import Differs, stock_model
from storage.trained import TrainedModel
from trainer_config import key
from utils import UserError, require, run_command, say

MARK = "vocabulary.json"  # lets trainlet read its own kind of tokenizer back, and tells an export from other folders
LONG_CONTEXT = 8192  # comparing more than this takes many minutes on a CPU


class Options(ModelOptions):
    """The keys of this command."""

    to: str = key(..., "the folder to write")
    adapter: bool = key(False, "write the LoRA adapter alone, for peft to load onto the starting model")
    dtype: Literal["float32", "bfloat16", "float16"] = key("float32", "type of the saved weights")
    overwrite: bool = key(False, "replace an earlier export in that folder")
    check_tokens: int | None = key(
        None, "length over which model.py must equal transformers' class; null: the context", ge=1
    )


def tokens_to_check(source: TrainedModel, asked: int | None) -> int:
    """The whole context. Of a very long one, at least as much as the run trained on."""
    context = source.arch.block_size
    trained = source.config.training.block_size if source.config else 0
    length = min(context, asked or max(trained, LONG_CONTEXT))
    if length > 1024:  # it takes a while
        say(f"comparing with transformers over {length} of {context} positions; check_tokens sets how many")
    return length


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    source, to = options.open(), Path(options.to).expanduser().resolve()
    earlier = (to / MARK).exists() and (to / "tokenizer.json").exists()
    if to.is_file() or (any(to.glob("*")) and not (earlier and options.overwrite)):
        raise UserError(f"{options.to} is not empty; choose another folder" + ", or pass overwrite=true" * earlier)
    transformers, tokenizer = require("transformers"), model_tokenizer(source.name, source.folder)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    converted = convert_tokenizer(tokenizer, source.arch)
    stop = stop_ids(tokenizer)
    ids = {
        "bos_token_id": converted.bos_token_id,
        "eos_token_id": stop[0] if len(stop) == 1 else stop,
        "pad_token_id": converted.pad_token_id,
    }
    model = with_room_for(load_model(source, torch.device("cpu"), "float32"), converted.pad_token_id)
    length = tokens_to_check(source, options.check_tokens)
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".export") as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        if options.adapter:
            how = save_adapter(source, folder, getattr(torch, options.dtype))
            try:
                stock_model(model, tokenizer, ids, length)
            except Differs as difference:
                raise UserError(f"{difference}; so the adapter would not fit it: drop adapter=true") from None
        else:
            how = save_model(model, tokenizer, ids, folder, getattr(torch, options.dtype), length)
        if source.arch.vision:
            save_processor(converted, source.arch, folder)
        converted.save_pretrained(folder)
        (folder / MARK).write_text(tokenizer.dumps())
        to.mkdir(exist_ok=True)
        for stale in [
            *to.glob("model*.safetensors*"),
            *to.glob("adapter_*"),
            to / "config.json",
            to / "chat_template.jinja",
        ]:
            stale.unlink(missing_ok=True)
        for file in folder.iterdir():
            shutil.move(file, to / file.name)
    say(f"wrote {source.checkpoint or source.name} to {options.to}; load it with {how.format(repr(options.to))}")


if __name__ == "__main__":
    run_command(main)
