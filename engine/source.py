"""A trained model, wherever it lies: a run folder, a Hugging Face folder, or the Hub."""

import json
import os
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint import find_checkpoint
from engine.settings import find_recipe, make_config, read_recipe
from hf.pretrained import read_architecture, read_weights
from model import Model
from storage.download import hub_folder
from storage.tensors import Weights
from trainer_config import Architecture, Device, Dtype, OutputsConfig, Section, TrainerConfig, key
from utils import UserError

RUN_FORMAT = 1


@dataclass
class Source:
    name: str
    folder: Path  # holds the tokenizer too
    arch: Architecture
    unmerged: Weights  # without the adapter
    adapter: Weights = field(default_factory=dict)
    config: TrainerConfig | None = None  # a run's
    checkpoint: Path | None = None
    base: "Source | None" = None  # where a run's frozen weights come from

    @property
    def weights(self) -> Weights:
        """With the adapter merged in as each weight is read. Nothing stored changes, so it is never added twice."""
        return merge_adapter(self.unmerged, self.adapter, self.config.adapter.scale) if self.config else self.unmerged


def plain_name(name: str) -> str:
    """A weight's name without the level that peft wraps around an adapted layer."""
    return name.replace(".base_layer.", ".")


def is_adapter(name: str) -> bool:
    return ".lora_" in name or ".pissa_" in name


def plain_adapter(adapter: Weights, layer: str) -> tuple[Tensor, Tensor]:
    """A and B of the change B @ A to the original weight. PiSSA first took its starting product out of that."""
    a, b = (adapter[f"{layer}.lora_{part}.default.weight"]().float() for part in "AB")
    if f"{layer}.pissa_A" not in adapter:
        return a, b
    return torch.cat((a, adapter[f"{layer}.pissa_A"]())), torch.cat((b, -adapter[f"{layer}.pissa_B"]()), dim=1)


def adapted_layers(adapter: Weights) -> list[str]:
    return [name.partition(".lora_A")[0] for name in adapter if ".lora_A" in name]


def merge_adapter(weights: Weights, adapter: Weights, scale: float) -> Weights:
    def merged(layer: str) -> Tensor:
        a, b = plain_adapter(adapter, layer)
        return torch.addmm(weights[f"{layer}.weight"]().float(), b, a, alpha=scale)

    return weights | {f"{layer}.weight": partial(merged, layer) for layer in adapted_layers(adapter)}


def read_record(run: Path) -> dict[str, Any]:
    try:
        record = json.loads((run / "run.json").read_bytes())
    except ValueError:
        raise UserError(f"{run / 'run.json'} is damaged; restore it from a backup") from None
    if record["format"] > RUN_FORMAT:
        raise UserError(f"{run} has format {record['format']}, from a newer trainlet; upgrade trainlet")
    return record


def run_folder(out_dir: str, root: str) -> Path:
    """`out_dir` inside `root`, unless it is absolute or is the path of a run as it stands."""
    inside, typed = Path(root).expanduser() / Path(out_dir).expanduser(), Path(out_dir)
    return typed if (typed / "run.json").exists() and not inside.exists() else inside


def no_run(folder: Path, root: str) -> UserError:
    others = sorted(path.parent.name for path in Path(root).glob("*/run.json"))
    return UserError(
        f"there is no run in {folder}; "
        + (f"set out_dir to one of {', '.join(others)}" if others else "set out_dir, or train first")
    )


def open_source(name: str, root: str = ".", checkpoint: str = "best") -> Source:
    folder = run_folder(name, root)
    if (folder / "run.json").exists():
        return open_run_source(folder, checkpoint)
    if not (folder / "origin.json").exists():
        return open_pretrained(name, hub_folder(name))
    origin = json.loads((folder / "origin.json").read_bytes())
    source = open_pretrained(origin["name"], hub_folder(origin["name"], origin["revision"]))
    if origin["files"] != describe_files(source.folder):
        raise UserError(f"{source.folder} has changed since {folder.parent} began from it; put the original back")
    return source


def open_pretrained(name: str, folder: Path) -> Source:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} holds neither run.json nor config.json; name a run folder or a model folder")
    arch = read_architecture(folder, name)
    with torch.device("meta"):
        names = [weight for weight, _ in Model(arch).named_parameters()]
    return Source(name, folder, arch, read_weights(folder, arch, names))


def open_run_source(folder: Path, which: str) -> Source:
    record = read_record(folder)
    arch, config = Architecture(**record["architecture"]), make_config(record["settings"])
    checkpoint = find_checkpoint(folder, which)
    saved = checkpoint.tensors("model")
    source = Source(str(folder), folder, arch, {}, config=config, checkpoint=checkpoint.folder)
    if record["partial"]:
        source.base = open_source(str(folder / "base"))
        source.unmerged |= source.base.unmerged if config.adapter.continue_adapter else source.base.weights
    for name in saved:
        side = source.adapter if is_adapter(name) else source.unmerged
        side[plain_name(name)] = partial(saved.__getitem__, name)
    return source


def describe_files(folder: Path) -> dict[str, list[Any]]:
    """Enough to notice replaced weights without reading them all: each file's size and last bytes."""
    marks = {}
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as stream:
            marks[file.name] = [stream.seek(-32, os.SEEK_END), stream.read().hex()]
    return marks


def pin(source: Source, to: Path) -> None:
    """Make `to` open as exactly this model for good. A run may train on or be deleted, so its files are linked."""
    to.mkdir()
    if source.checkpoint is None:
        on_disk = Path(source.name).expanduser().is_dir()
        name, revision = (str(source.folder.resolve()), None) if on_disk else (source.name, source.folder.name)
        origin = {"name": name, "revision": revision, "files": describe_files(source.folder)}
        (to / "origin.json").write_text(json.dumps(origin))
        return
    saved = to / "checkpoints" / source.checkpoint.name
    saved.mkdir(parents=True)
    shutil.copy(source.checkpoint / "manifest.json", saved)
    for name in ("run.json", "vocabulary.json"):
        shutil.copy(source.folder / name, to)
    for file in source.checkpoint.glob("model-*"):
        try:
            os.link(file, saved / file.name)
        except OSError:  # another file system
            shutil.copy(file, saved)
    if source.base:
        pin(source.base, to / "base")


class ModelOptions(Section):
    """How sample.py and the tools name a model."""

    out_dir: str | None = key(None, "the run; null: the one in config.yaml")
    init_from: str | None = key(None, "in place of a run: gpt2*, a Hub id, or a model folder")
    checkpoint: str = key("best", "best, last, or a step", pattern=r"^(best|last|\d+)$")

    def open(self) -> Source:
        if self.init_from not in (None, "resume") and self.out_dir:
            raise UserError("out_dir and init_from both name a model; keep one")
        if self.init_from and self.init_from != "resume":
            return open_source(self.init_from, runs_root(), self.checkpoint)
        return open_run_source(find_run(self.out_dir), self.checkpoint)


class DeviceOptions(ModelOptions):
    device: Device = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: Dtype = key("auto", "auto, float32, bfloat16 or float16")


def runs_root() -> str:
    return read_recipe(find_recipe("config.yaml")).get("outputs.pretrained_models") or OutputsConfig().pretrained_models


def find_run(out_dir: str | None) -> Path:
    out_dir = out_dir or read_recipe(find_recipe("config.yaml")).get("training.out_dir") or "default"
    folder = run_folder(out_dir, runs_root())
    if not (folder / "run.json").exists():
        raise no_run(folder, runs_root())
    return folder
