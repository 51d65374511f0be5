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

from data.tokenizer import IMAGE, Tokenizer
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.pinning import run_that_needs
from engine.trained import TrainedModel
from hf.export_adapter import save_adapter
from hf.export_config import finish_configs
from hf.export_gguf import check_gguf, save_gguf
from hf.export_model import add_padding_row, model_files, save_family, save_stock, save_with_code
from hf.export_tokenizer import convert_tokenizer, save_processor, save_tokenizer
from hf.folder_swap import replacing_folder
from hf.stock import Differs, auto_class, stock_model
from hf.transformers_model import TransformersModel
from hf.transformers_source import quiet_transformers
from model import Model
from options import ModelOptions, key, parse_options, runs_root
from resume import is_run
from reuse import ROLES
from sample import SKIPPED_EDIT, forward_does_more, stop_ids
from utils import UserError, run_command, say, warn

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


def find_stock(model: Model, tokenizer: Tokenizer, ids: dict, length: int, options: Options) -> Any:
    """The model as one of transformers' own classes, or None."""
    try:
        return stock_model(model, tokenizer, ids, length)
    except Differs as difference:
        if options.adapter or options.gguf:  # other programs' own code would run these
            option = "adapter" if options.adapter else "gguf"
            raise UserError(f"{difference}; so what is asked for would not fit it: drop {option}=true") from None
        warn(f"{difference}; so the export carries model.py with it")
        return None


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    to = Path(options.to).expanduser().resolve()
    source = options.open()
    check_target(to, source, options)
    quiet_transformers()
    tokenizer = model_tokenizer(source.name, source.folder)
    converted = convert_tokenizer(tokenizer, source.arch)
    if options.gguf and options.adapter:
        raise UserError("a GGUF file holds the whole model; drop adapter=true")
    if options.adapter and not source.adapter:
        raise UserError(f"{source.name} has no adapter; drop adapter=true")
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
    model = load_model(source, torch.device("cpu"), "float32")
    if source.arch.reward_head:
        add_padding_row(model, converted.pad_token_id)
    if forward_does_more(model):
        raise UserError(SKIPPED_EDIT)
    stock = find_stock(model, tokenizer, ids, tokens_to_check(source, options.check_tokens), options)
    dtype = getattr(torch, options.dtype)
    with replacing_folder(to, outdated_files(to)) as folder:
        if options.gguf:
            save_gguf(stock, source.arch, converted, stop, folder / "model.gguf", half=options.dtype != "float32")
        if options.adapter:
            base = save_adapter(source, folder, dtype)
        elif stock:
            save_stock(stock.to(dtype), folder)
        elif isinstance(model, TransformersModel):
            save_family(model, ids, folder, dtype)
        else:
            save_with_code(model, ids | {"image_token_id": tokenizer.added.get(IMAGE)}, folder, dtype)
        has_code = any(folder.glob("*.py"))
        if source.arch.vision:
            save_processor(converted, source.arch, folder)
        finish_configs(folder, tokenizer, ids, generates=not source.arch.reward_head)
        save_tokenizer(converted, tokenizer, folder)
        (folder / VOCABULARY).write_text(tokenizer.dumps())
        for file in folder.glob("*.safetensors"):  # which are written for their owner alone
            if file.stat().st_mode != (folder / VOCABULARY).stat().st_mode:
                shutil.copymode(folder / VOCABULARY, file)
    if options.adapter:
        how = f"peft.PeftModel.from_pretrained(model, {options.to!r}), on {base}"
    else:
        trust = ", trust_remote_code=True" if has_code else ""
        how = f"{auto_class(source.arch, is_stock=not has_code)}.from_pretrained({options.to!r}{trust})"
    say(f"wrote {source.checkpoint or source.name} to {options.to}; load it with {how}")


if __name__ == "__main__":
    run_command(main)
