"""The command line of sample.py and the tools, and how it names a model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from checkpoint import run_folder
from data.tokenizer import Tokenizer, read_tokenizer
from errors import exit_with_help
from model import Model
from resume import find_checkpoint, is_run, no_run, note_other_code, read_record
from settings import find_recipe, only, read_recipe, split_arguments, typed, validate, without_secrets
from trainer_config import Amount, Architecture, Count, Device, Dtype, Section, Share
from utils import UserError, pick_device, pick_dtype, require, tune


class ModelOptions(Section):
    """How sample.py and the tools name a model."""

    out_dir: str | None = None  # the run; null: the one in config.yaml
    init_from: str | None = None  # in place of a run: gpt2*, a Hub id, or a model folder
    checkpoint: str = Field("best", pattern=r"^(best|last|\d+(,\d+)*)$")  # or last, a step, or a mean of them: 400,500

    def open(self) -> Any:
        """The TrainedModel."""
        if self.init_from in (None, "resume"):
            return require("engine.source:open_run_source")(find_run(self.out_dir), self.checkpoint)
        if self.out_dir:
            raise UserError("out_dir and init_from both name a model; keep one")
        return require("engine.source:open_source")(self.init_from, runs_root(), self.checkpoint)


class DeviceOptions(ModelOptions):
    """A model, and where it is to run."""

    device: Device = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Dtype = "auto"  # auto: as in training

    def load(self) -> tuple[Model, Tokenizer, torch.device, str]:
        """Also gives the device and the dtype that were chosen."""
        device = pick_device(self.device)
        dtype = pick_dtype(self.dtype, device)
        tune(device)
        if not self.init_from and "," not in self.checkpoint and dtype != "pure_bfloat16":
            run = find_run(self.out_dir)
            record = read_record(run)
            if record["settings"]["training.init_from"] == "scratch":  # all of it is in its own checkpoint
                model = Model(Architecture(**record["architecture"], to_be_loaded=("",)))
                find_checkpoint(run, self.checkpoint).load_weights(model)
                model.arch.to_be_loaded = ()
                note_other_code(run, record, "model.py")
                return model.to(device).eval(), read_tokenizer(run), device, dtype
        source = self.open()
        tokenizer = require("data.vocabulary:model_tokenizer")(source.name, source.folder)
        return require("engine.build:load_model")(source, device, dtype), tokenizer, device, dtype


class SamplingOptions(Section):
    """How text is written."""

    max_new_tokens: Count = 200  # most tokens to write
    temperature: Amount = 0.8  # 0: always the likeliest token
    top_k: Count = 0  # sample among this many likeliest tokens; 0: all
    top_p: Share = 1.0  # sample among the likeliest tokens that hold this much probability
    seed: int = 1337  # the same seed gives the same text
    chat: bool | None = None  # use the chat template; null: if the model has one


def runs_root() -> str:
    """As config.yaml has it. Halfway through an edit, that must not bar the way to a run."""
    with suppress(UserError):
        return only(read_recipe(find_recipe()), "pretrained_models").pretrained_models
    return "runs"


def find_run(out_dir: str | None) -> Path:
    folder = run_folder(out_dir or only(read_recipe(find_recipe()), "out_dir").out_dir, runs_root())
    if not is_run(folder):
        read_recipe(find_recipe())  # if it cannot be read, that may be why
        raise no_run(folder, runs_root())
    return folder


def parse_options(kind: Any, argv: list[str], usage: str | None) -> Any:
    """The arguments of sample.py or a tool."""
    if {"-h", "--help"} & set(argv):
        exit_with_help(usage, {"keys": kind})
    plain, pairs = split_arguments(argv)
    if plain:
        raise UserError(f"{plain[0]} is not key=value; --help lists the keys")
    values = {name: typed(name, text, kind.model_fields.get(name)) for name, text in pairs.items()}
    return validate(kind, without_secrets(values))
