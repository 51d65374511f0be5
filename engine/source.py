"""A trained model as it lies in a run folder, a Hugging Face folder or the Hub. engine/build.py makes a Model of it."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from checkpoint import run_folder
from resume import Checkpoint, Weights, but_for, find_checkpoint, is_adapter, is_run, read_record
from settings import make_config
from trainer_config import AdapterConfig, Architecture, TrainerConfig
from utils import UserError, read_json, require

BY_TOKEN = ("embed_tokens.weight", "embed_values.weight", "lm_head.weight", "lm_head.bias")  # a row for each id


@dataclass(frozen=True)
class TrainedModel:
    """A run's checkpoint or a Hugging Face model: its shape, and a way to read each of its weights."""

    name: str
    folder: Path  # holds the tokenizer too
    arch: Architecture
    weights: Weights  # any adapter is merged in as each is read. Nothing stored changes, so it is never added twice.
    unmerged: Weights  # without the adapter
    adapter: Weights = field(default_factory=dict)
    config: TrainerConfig | None = None  # a run's
    checkpoint: Checkpoint | None = None  # which outlasts its folder
    base: "TrainedModel | None" = None  # where a run's frozen weights come from
    record: dict[str, Any] = field(default_factory=dict)  # its run.json
    dtype: str = "float32"  # of the stored model that it is, or that its chain of runs began from

    def __str__(self) -> str:
        return str(self.checkpoint.folder) if self.checkpoint else self.name

    def reads_from(self, folder: Path) -> bool:
        """Whether it, or a model under it, lies in that folder."""
        if self.base and self.base.reads_from(folder):
            return True
        return self.folder.resolve().is_relative_to(folder.resolve())

    def starting_weights(self, cfg: AdapterConfig) -> Weights:
        """For a run that starts from this model: its adapter stays apart only if it is to be trained further."""
        return self.unmerged | self.adapter if cfg.continue_adapter else self.weights


def trains_whole_decoder(cfg: AdapterConfig) -> bool:
    return not (cfg.lora_rank or cfg.train_modules or cfg.train_last_blocks or cfg.freeze_decoder)


def lora_scale(cfg: AdapterConfig) -> float:
    return cfg.lora_alpha / (cfg.lora_rank or 1)


def describe_files(folder: Path) -> dict[str, list[Any]]:
    """Enough to notice replaced weights without reading them all: each file's size and last bytes."""
    marks = {}
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as stream:
            marks[file.name] = [stream.seek(-32, os.SEEK_END), stream.read().hex()]
    return marks


def open_source(name: str, root: str = ".", checkpoint: str = "best") -> TrainedModel:
    """`name` is a run inside `root`, a folder, a ckpt.pt or a Hub id. No weight is read until it is asked for."""
    folder = run_folder(name, root)
    if is_run(folder):
        return open_run_source(folder, checkpoint)
    if not (folder / "origin.json").exists():
        return open_foreign(name)
    origin = read_json(folder / "origin.json")  # which engine/pinning.py wrote
    source = open_foreign(origin["name"], origin["revision"], folder / "base")
    if origin["files"] != describe_files(source.folder):
        raise UserError(f"{source.name} has changed since {folder.parent} began from it; put the original back")
    return source


def open_foreign(name: str, revision: str | None = None, pinned_base: Path | None = None) -> TrainedModel:
    """If it is an adapter, it goes onto the `pinned_base`, or else onto the model that it names."""
    from data.hub import adapter_base, hub_folder, is_peft_folder
    from hf.nanogpt import converted, find_ckpt
    from hf.pretrained import open_pretrained

    if ckpt := find_ckpt(name):
        return open_pretrained(str(ckpt), converted(ckpt))
    folder = hub_folder(name, revision)
    if not is_peft_folder(folder):
        return open_pretrained(name, folder)
    base = open_source(str(pinned_base)) if pinned_base else open_foreign(adapter_base(folder))
    return require("hf.peft_source:open_adapter")(name, folder, base)


def open_run_source(folder: Path, which: str) -> TrainedModel:
    if "," in which:
        return average([open_run_source(folder, step) for step in which.split(",")])
    record = read_record(folder)
    arch = Architecture(**record["architecture"])
    config = make_config(record["settings"])
    checkpoint = find_checkpoint(folder, which)
    base = open_source(str(folder / "base")) if record["partial"] else None
    stored = checkpoint.weights(base.starting_weights(config.adapter) if base else {})
    adapter = {name: read for name, read in stored.items() if is_adapter(name)}
    weights = unmerged = but_for(stored, adapter)
    if adapter:
        weights = require("hf.merging:merge_adapter")(unmerged, adapter, lora_scale(config.adapter), arch)
    own_dtype = "bfloat16" if config.dtype == "pure_bfloat16" else "float32"
    dtype = base.dtype if base else record.get("base_dtype") or own_dtype
    return TrainedModel(str(folder), folder, arch, weights, unmerged, adapter, config, checkpoint, base, record, dtype)


def average(models: list[TrainedModel]) -> TrainedModel:
    """The mean of their weights, each with its adapter merged in. What is no float is the last one's."""

    def read(name: str) -> Tensor:
        last = models[-1].weights[name]()
        if not last.is_floating_point():
            return last
        return sum((model.weights[name]().float() for model in models[:-1]), last.float()) / len(models)

    weights: Weights = {name: partial(read, name) for name in models[-1].weights}
    return replace(models[-1], weights=weights, unmerged=weights, adapter={})
