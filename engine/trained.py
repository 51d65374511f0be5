"""A trained model as it lies on disk. engine/source.py finds one, and engine/build.py makes a Model of it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resume import Checkpoint, Weights
from trainer_config import AdapterConfig, Architecture, TrainerConfig

BY_TOKEN = ("embed_tokens.weight", "lm_head.weight", "lm_head.bias")  # these have a row for each id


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
    checkpoint: Path | None = None
    opened: Checkpoint | None = None  # which outlasts its folder
    base: "TrainedModel | None" = None  # where a run's frozen weights come from
    record: dict[str, Any] = field(default_factory=dict)  # its run.json

    def folders(self) -> list[Path]:
        """All that it is read from."""
        return [self.folder.resolve(), *(self.base.folders() if self.base else [])]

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
