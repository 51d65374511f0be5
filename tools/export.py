"""Write a folder that transformers loads.

python -m tools.export out_dir=RUN to=FOLDER                 the model, with any adapter merged in
python -m tools.export out_dir=RUN to=FOLDER adapter=true    only the adapter, for peft
python -m tools.export out_dir=RUN to=FOLDER gguf=true       also FOLDER/model.gguf, for llama.cpp
"""

import os
import re
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError

from data.files import clear_temporary
from engine.pinning import run_that_needs
from engine.source import TrainedModel
from options import ModelOptions, parse_options, runs_root
from resume import is_run
from reuse import ROLES
from trainer_config import Size
from utils import UserError, remove, require, run_command, say, sync_to_disk, temporary_beside

CONFIG_FILES = ("config.json", "adapter_config.json")  # nothing loads a folder that lacks them
EXPORTED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.model|model\.gguf"
    r"|(generation|processor|preprocessor)_config\.json|modeling_scorer\.py"
)


class Options(ModelOptions):
    """The keys of this command."""

    to: str  # the folder to write
    adapter: bool = False  # write the LoRA adapter alone, for peft to load onto the starting model
    gguf: bool = False  # also write model.gguf for llama.cpp, of a model with tokenizer=bpe or gpt2
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the weights; auto: the base's, else float32
    overwrite: bool = False  # replace an earlier export in that folder
    check_tokens: Size | None = None  # length over which model.py must equal transformers' class; null: the context


def check_target(to: Path, source: TrainedModel, overwrite: bool) -> None:
    """An export must not take the place of anything that a model is read from."""
    if source.reads_from(to):
        raise UserError(f"{to} holds what {source.name} is read from; choose another folder")
    for part in (to, *to.parents):
        if part.name in ("checkpoints", *ROLES) and is_run(part.parent):
            raise UserError(f"{to} is a part of the run {part.parent}; choose another folder")
    if (to / "vocabulary.json").exists() and (to / "tokenizer.json").exists():  # only an export has both
        if not overwrite:
            raise UserError(f"{to} is not empty; choose another folder, or pass overwrite=true")
        if run := run_that_needs(to, [Path(runs_root()), source.folder.parent]):
            raise UserError(f"the run {run} needs the model in {to}; choose another folder")
    elif to.is_file() or any(to.glob("[!.]*")):
        raise UserError(f"{to} is not empty; choose another folder")


def move_in(new: Path, to: Path) -> None:
    """The config goes first and comes last, so that a kill never leaves a mixture of two models that loads."""
    outdated = [*CONFIG_FILES, *filter(EXPORTED.fullmatch, os.listdir(to))]
    if (to / "modeling_trainlet.py").exists():
        outdated += [file.name for file in require("hf.export_model:model_files")()]
    for name in outdated:
        (to / name).unlink(missing_ok=True)
    for file in sorted(new.iterdir(), key=lambda file: file.name in CONFIG_FILES):
        file.replace(to / file.name)


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    to = Path(options.to).expanduser().resolve()
    source = options.open()
    check_target(to, source, options.overwrite)
    if options.dtype == "auto":  # peft keeps an adapter in float32 on any base
        options.dtype = "float32" if options.adapter else source.dtype
    # Inside an existing folder, which may be a mount point: a rename cannot cross file systems.
    new = temporary_beside(to / to.name if to.exists() else to)
    try:
        clear_temporary(new.parent, of=re.escape(to.name))
        new.mkdir(parents=True)
        loader = require("hf.export_model:write_export")(source, options, new)
        usual = (new / "vocabulary.json").stat().st_mode
        for file in new.iterdir():
            if file.stat().st_mode != usual:  # safetensors writes for the owner alone
                file.chmod(usual)
            sync_to_disk(file)
        if to.exists():
            move_in(new, to)
        else:
            new.rename(to)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {to} ({error}); make room or allow it, and run this again") from None
    finally:
        remove(new)
    say(f"wrote {source} to {options.to} in {options.dtype}; load it with {loader}")


if __name__ == "__main__":
    run_command(main)
