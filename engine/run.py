"""The run folder: what is written there, by whom, and which other models it holds on to."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, Timeout

from engine.architecture import new_architecture
from engine.checkpoint import Checkpoint, discard, find_checkpoint, saved_steps
from storage.atomic import write_atomically
from storage.trained import TrainedModel
from trainer_config import Architecture, TrainerConfig
from utils import UserError, gather, rank, say

OWN_FOLDERS = ("checkpoints", "base", "teacher", "reward_model", "generations", "margins", "samples")
OWN_FILES = ("metrics.jsonl", "metrics.png", "best.safetensors")


@dataclass(frozen=True)
class Run:
    """One launch: its folder, its config, and what it starts from. It holds the folder's lock until it is closed."""

    folder: Path
    config: TrainerConfig
    record: dict[str, Any]  # what run.json carries over from launch to launch
    resumed: bool
    start: TrainedModel | None  # the model that the run began from, if this launch needs it
    writes: bool
    lock: BaseFileLock
    kept: dict[str, TrainedModel] = field(default_factory=dict)  # by role, what `keep` was asked for

    @property
    def origin(self) -> tuple[str, Path] | None:
        """The name and folder of the model whose tokenizer this run uses."""
        if self.resumed:
            return "", self.folder
        return (self.start.name, self.start.folder) if self.start else None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        self.lock.release()

    def keep(self, role: str, name: str = "") -> TrainedModel:
        """The model `name`, or else the starting model. Every resume gets the one that the first launch got."""
        from engine.source import open_source

        if self.resumed and (self.folder / role).exists():
            return open_source(str(self.folder / role))
        if role in self.kept:
            return self.kept[role]
        source = open_source(name, self.config.outputs.pretrained_models) if name else self.start
        if source is None:
            raise UserError("this objective needs a trained model; set init_from=RUN_OR_HUB_ID")
        if source.folder.resolve() == self.folder.resolve():
            raise UserError(f"{self.folder} cannot be both the {role} and out_dir; choose another out_dir")
        self.kept[role] = source
        return source

    def architecture(self, vocab_size: int, reward_head: bool) -> Architecture:
        if not self.resumed:
            return new_architecture(self.config, self.start, vocab_size, reward_head)
        adjustable = {"dropout": self.config.training.dropout, "aux_loss_coef": self.config.model.aux_loss_coef}
        return Architecture(**self.record["architecture"] | adjustable)

    def last_checkpoint(self) -> Checkpoint | None:
        if not self.resumed:
            return None
        return gather(find_checkpoint(self.folder, "last", ("model", "optim")) if rank() == 0 else None)[0]

    def claim(self) -> None:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        if rank() == 0 and self.writes and not self.lock.is_locked:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(timeout=2)  # a killed predecessor may still be on its way out
            except Timeout:
                raise UserError(
                    f"another process is training in {self.folder}; stop it, or choose another out_dir"
                ) from None

    def begin(self, arch: Architecture, vocabulary: str, data: str, step: int, partial: bool) -> None:
        """Write the folder. This comes last in set-up, so that a launch that fails leaves it as it was.

        `data` is the training data's fingerprint. The checkpoints of a `partial` run leave frozen weights to its base.
        """
        if self.record.get("data", data) != data:
            say("warning: the training data differs from what this run has used so far, so the resume is not exact")
        if partial:
            self.keep("base")
        sections = resolved(self.config)
        settings = {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}
        record = self.record | {"architecture": arch.model_dump(), "data": data, "settings": settings}
        record["partial"] = partial or self.record.get("partial", False)  # older checkpoints may still need the base
        gather(None)  # every rank has read the folder
        if rank() == 0 and self.writes:
            self.claim()
            if not (self.resumed or self.config.training.overwrite) and saved_steps(self.folder):
                raise UserError(f"another launch has begun a run in {self.folder}; choose another out_dir")
            self.tidy(step)
            (self.folder / "config.yaml").unlink(missing_ok=True)  # or a kill here would make the old one look edited
            write_atomically(self.folder / "run.json", json.dumps(record, indent=1))
            write_atomically(self.folder / "config.yaml", yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))
            write_atomically(self.folder / "vocabulary.json", vocabulary)
            for role, source in self.kept.items():
                from engine.pinning import pin

                pin(source, self.folder / f".{role}.tmp")
                (self.folder / f".{role}.tmp").rename(self.folder / role)
        gather(None)

    def write_rows(self, subfolder: str, step: int, rows: list[dict[str, Any]]) -> None:
        """What an evaluation produced, as JSON Lines."""
        if rows and rank() == 0 and self.writes:
            (self.folder / subfolder).mkdir(exist_ok=True)
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            write_atomically(self.folder / subfolder / f"step-{step:08d}.jsonl", lines)

    def tidy(self, step: int) -> None:
        """Remove what a kill left half-written, and on a fresh start the run before."""
        for path in [
            *self.folder.glob(".*.tmp"),
            *self.folder.glob("checkpoints/.*.tmp"),
            *self.folder.glob(".tmp*"),
            *self.folder.glob("checkpoints/*/.*.tmp"),
        ]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if not self.resumed:
            for name in OWN_FOLDERS:
                if (self.folder / name).exists():
                    discard(self.folder / name)
            for name in OWN_FILES:
                (self.folder / name).unlink(missing_ok=True)
        for later, path in saved_steps(self.folder).items():
            if later > step:  # it failed its check; keep it for a rescue by hand
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(path.with_suffix(".damaged"))


def resolved(config: TrainerConfig) -> dict[str, dict[str, Any]]:
    """Every setting by section, but for those that follow from others."""
    sections = config.model_dump()
    training = sections["training"]
    if training["epochs"] or training["max_tokens"] or training["tokens_per_param"]:
        del training["max_iters"]
    if training["warmup_ratio"] is not None:
        del training["warmup_iters"]
    return sections
