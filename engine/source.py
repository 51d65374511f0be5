"""Opening a trained model, wherever it lies: a run folder, a Hugging Face folder, or the Hub."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from checkpoint import run_folder
from engine.trained import TrainedModel, describe_files, lora_scale
from resume import Weights, find_checkpoint, is_adapter, is_run, read_record
from settings import make_config
from trainer_config import Architecture
from utils import UserError, require


def open_source(name: str, root: str = ".", checkpoint: str = "best") -> TrainedModel:
    """`name` is a run inside `root`, a folder, a ckpt.pt or a Hub id. No weight is read until it is asked for."""
    folder = run_folder(name, root)
    if is_run(folder):
        return open_run_source(folder, checkpoint)
    if not (folder / "origin.json").exists():
        return open_foreign(name)
    origin = json.loads((folder / "origin.json").read_bytes())  # which engine/pinning.py wrote
    source = open_foreign(origin["name"], origin["revision"], folder / "base")
    if origin["files"] != describe_files(source.folder):
        changed = source.name if Path(source.name).is_file() else source.folder
        raise UserError(f"{changed} has changed since {folder.parent} began from it; put the original back")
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
    weights = unmerged = {name: read for name, read in stored.items() if not is_adapter(name)}
    if adapter:
        weights = require("hf.merging:merge_adapter")(unmerged, adapter, lora_scale(config.adapter), arch)
    return TrainedModel(
        str(folder), folder, arch, weights, unmerged, adapter, config, checkpoint.folder, checkpoint, base, record
    )


def average(models: list[TrainedModel]) -> TrainedModel:
    """The mean of their weights, each with its adapter merged in. What is no float is the last one's."""

    def read(name: str) -> Tensor:
        last = models[-1].weights[name]()
        if not last.is_floating_point():
            return last
        return sum((model.weights[name]().float() for model in models[:-1]), last.float()) / len(models)

    weights: Weights = {name: partial(read, name) for name in models[-1].weights}
    return replace(models[-1], weights=weights, unmerged=weights, adapter={})
