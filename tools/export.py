"""Write a folder that transformers loads.

python -m tools.export out_dir=RUN to=FOLDER                 the model, with any adapter merged in
python -m tools.export out_dir=RUN to=FOLDER adapter=true    only the adapter, for peft
python -m tools.export out_dir=RUN to=FOLDER gguf=true       also FOLDER/model.gguf, for llama.cpp
"""

import re
import shutil
from pathlib import Path
from typing import Any, Literal

import torch

from data.tokenizer import Tokenizer
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.folders import is_run
from engine.generate import SKIPPED_EDIT, forward_does_more
from engine.options import ModelOptions, parse_options, runs_root
from engine.overwriting import ROLES
from engine.pinning import run_that_needs
from engine.writing import stop_ids
from hf.export_adapter import save_adapter
from hf.export_config import finish_configs
from hf.export_gguf import check_gguf, save_gguf
from hf.export_model import model_files, save_model, with_room_for
from hf.export_tokenizer import convert_tokenizer, save_processor, save_tokenizer
from hf.folder_swap import replacing_folder
from hf.stock import Differs, stock_model
from model import Model
from storage.trained import TrainedModel
from trainer_config import key
from utils import UserError, require, run_command, say

VOCABULARY = "vocabulary.json"  # our own form of the tokenizer, which also tells an export from other folders
EXPORTED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model|model\.gguf"
    r"|((adapter|generation|processor|preprocessor)_)?config\.json|modeling_scorer\.py"
)
LONG_CONTEXT = 8192  # comparing more than this takes many minutes on a CPU


class Options(ModelOptions):
    """The keys of this command."""

    to: str = key(..., "the folder to write")
    adapter: bool = key(False, "write the LoRA adapter alone, for peft to load onto the starting model")
    gguf: bool = key(False, "also write model.gguf for llama.cpp, of a model with tokenizer=bpe or gpt2")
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
    if length > 1024 and not source.arch.transformers:  # it takes a while
        say(f"comparing with transformers over {length} of {context} positions; check_tokens sets how many")
    return length


def check_target(to: Path, source: TrainedModel, options: Options) -> None:
    """An export must not take the place of anything that a model is read from."""
    for folder in source.folders():
        if folder.is_relative_to(to):
            raise UserError(f"{options.to} holds what {source.name} is read from; choose another folder")
    for parent in to.parents:
        if to.relative_to(parent).parts[0] in ("checkpoints", *ROLES) and is_run(parent):
            raise UserError(f"{options.to} is a part of the run {parent}; choose another folder")
    earlier = (to / VOCABULARY).exists() and (to / "tokenizer.json").exists()
    if to.is_file() or (any(to.glob("[!.]*")) and not (earlier and options.overwrite)):
        fix = "choose another folder, or pass overwrite=true" if earlier else "choose another folder"
        raise UserError(f"{options.to} is not empty; {fix}")
    if earlier and (run := run_that_needs(to, [Path(runs_root()), source.folder.parent])):
        raise UserError(f"the run {run} needs the model in {options.to}; choose another folder")


def outdated_files(to: Path) -> list[Path]:
    """Those of an earlier export."""
    files = [file for file in to.glob("*") if EXPORTED.fullmatch(file.name)]
    if (to / "modeling_trainlet.py").exists():
        files += [to / file.name for file in reversed(model_files())]  # that file last, as it marks the others
    return files


def require_stock(model: Model, tokenizer: Tokenizer, ids: dict[str, Any], length: int, option: str) -> None:
    """For what is of use only if other programs' own code computes what model.py does."""
    try:
        if not model.arch.transformers:
            stock_model(model, tokenizer, ids, length)
    except Differs as difference:
        raise UserError(f"{difference}; so what is asked for would not fit it: drop {option}") from None


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    to = Path(options.to).expanduser().resolve()
    source = options.open()
    check_target(to, source, options)
    transformers, tokenizer = require("transformers"), model_tokenizer(source.name, source.folder)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    converted = convert_tokenizer(tokenizer, source.arch)
    if options.gguf and options.adapter:
        raise UserError("a GGUF file holds the whole model; drop adapter=true")
    if options.gguf:
        check_gguf(source.arch, tokenizer, converted)
    elif to.suffix == ".gguf":
        say(f"note: {options.to} will be a folder for transformers; gguf=true also writes a GGUF file into it")
    stop = stop_ids(tokenizer)
    ids = {
        "bos_token_id": converted.bos_token_id,
        "eos_token_id": stop[0] if len(stop) == 1 else stop,
        "pad_token_id": converted.pad_token_id,
    }
    model = with_room_for(load_model(source, torch.device("cpu"), "float32"), converted.pad_token_id)
    if forward_does_more(model):
        raise UserError(SKIPPED_EDIT)
    length = tokens_to_check(source, options.check_tokens)
    with replacing_folder(to, outdated_files(to)) as folder:
        if options.adapter:
            how = save_adapter(source, folder, getattr(torch, options.dtype))
            require_stock(model, tokenizer, ids, length, "adapter=true")
        else:
            if options.gguf:
                require_stock(model, tokenizer, ids, length, "gguf=true")
                save_gguf(model, tokenizer, converted, stop, folder / "model.gguf", half=options.dtype != "float32")
            how = save_model(model, tokenizer, ids, folder, getattr(torch, options.dtype), length)
        if source.arch.vision:
            save_processor(converted, source.arch, folder)
        finish_configs(folder, tokenizer, ids, generates=not source.arch.reward_head)
        save_tokenizer(converted, tokenizer, folder)
        (folder / VOCABULARY).write_text(tokenizer.dumps())
        for file in folder.glob("*.safetensors"):  # which are written for their owner alone
            if file.stat().st_mode != (folder / VOCABULARY).stat().st_mode:
                shutil.copymode(folder / VOCABULARY, file)
    say(f"wrote {source.checkpoint or source.name} to {options.to}; load it with {how.format(repr(options.to))}")


if __name__ == "__main__":
    run_command(main)
