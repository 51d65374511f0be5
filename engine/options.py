"""The command line of sample.py and the tools, and how it names a model."""

from pathlib import Path

from engine.folders import is_run, no_run, run_folder
from engine.overwriting import settle
from engine.settings import (
    Options,
    describe,
    exit_with_help,
    find_recipe,
    parse_recipe,
    peek_recipe,
    split_arguments,
    typed,
    validate,
)
from engine.source import CHECKPOINTS, open_run_source, open_source
from storage.trained import TrainedModel
from trainer_config import Device, Dtype, OutputsConfig, Section, key
from utils import UserError


class ModelOptions(Section):
    """How sample.py and the tools name a model."""

    out_dir: str | None = key(None, "the run; null: the one in config.yaml")
    init_from: str | None = key(None, "in place of a run: gpt2*, a Hub id, or a model folder")
    checkpoint: str = key("best", "best, last, a step, or several to average: 400,500", pattern=CHECKPOINTS)

    def open(self) -> TrainedModel:
        if self.init_from not in (None, "resume") and self.out_dir:
            raise UserError("out_dir and init_from both name a model; keep one")
        if self.init_from and self.init_from != "resume":
            return open_source(self.init_from, runs_root(), self.checkpoint)
        return open_run_source(find_run(self.out_dir), self.checkpoint)


class DeviceOptions(ModelOptions):
    """A model, and where it is to run."""

    device: Device = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: Dtype = key("auto", "auto, float32, bfloat16 or float16")


class SamplingOptions(Section):
    """How text is written."""

    max_new_tokens: int = key(200, "most tokens to write", ge=0)
    temperature: float = key(0.8, "0: always the likeliest token", ge=0)
    top_k: int = key(0, "sample among this many likeliest tokens; 0: all", ge=0)
    top_p: float = key(1.0, "sample among the likeliest tokens that hold this much probability", gt=0, le=1)
    seed: int = key(1337, "the same seed gives the same text")
    chat: bool | None = key(None, "use the chat template; null: if the model has one")


def runs_root() -> str:
    return peek_recipe(find_recipe("config.yaml")).get("outputs.pretrained_models") or OutputsConfig().pretrained_models


def find_run(out_dir: str | None) -> Path:
    out_dir = out_dir or parse_recipe(find_recipe("config.yaml"))[0].get("training.out_dir") or "default"
    folder = run_folder(out_dir, runs_root())
    settle(folder)
    if not is_run(folder):
        parse_recipe(find_recipe("config.yaml"))  # if it cannot be read, that may be why
        raise no_run(folder, runs_root())
    return folder


def parse_options(kind: type[Options], argv: list[str], usage: str | None) -> Options:
    """The arguments of sample.py or a tool."""
    exit_with_help(argv, f"{usage}\n{describe(kind)}")
    plain, pairs = split_arguments(argv)
    if plain:
        raise UserError(f"{plain[0]} is not key=value; --help lists the keys")
    return validate(kind, {name: typed(name, text, kind.model_fields.get(name)) for name, text in pairs.items()})
