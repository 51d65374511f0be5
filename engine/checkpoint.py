"""Checkpoints: folders of safetensors files that appear whole or not at all, and load on any number of ranks.

checkpoints/step-00000500/manifest.json          format version, the loop's state, each file's size and CRC-32,
                                                 the optimiser's other state, and the names of the frozen weights
                          model-R.safetensors    rank R's rows of each weight and buffer, named "NAME@FIRST_ROW"
                          optim-R.safetensors    the same for optimiser state, named "NAME/STATE@FIRST_ROW"

Format 1 is the same without buffers, and with less in the manifest: no `optimizer`, `frozen` or recent losses.
"""

import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from storage.atomic import write_atomically
from storage.tensors import Tensors, Weights
from storage.trained import plain_name
from utils import UserError, say, warn

FORMAT = 2


@dataclass
class State:
    """What the loop carries from step to step, besides tensors."""

    step: int = 0  # finished updates
    rows: int = 0  # sequences used, which is the position in the data
    earlier_rows: int = 0  # that a fork's parents took from other data
    tokens: int = 0
    seconds: float = 0.0
    val_losses: list[tuple[int, float]] = field(default_factory=list)  # (step, loss) of every evaluation
    val_data: str = ""  # what they were measured on
    earlier_bests: list[int] = field(default_factory=list)  # by validation data that has since changed
    evaluated_at: int = -1
    stalls: int = 0  # evaluations since the best one
    recent_losses: list[float] = field(default_factory=list)  # see engine/health.py
    spikes: list[tuple[int, float]] = field(default_factory=list)  # (step, the loss at which it will have healed)
    scaler: dict[str, Any] = field(default_factory=dict)
    objective: dict[str, Any] = field(default_factory=dict)

    @property
    def best_step(self) -> int | None:
        return min(((loss, step) for step, loss in self.val_losses if step), default=(0, None))[1]

    def validate_on(self, data: str) -> None:
        """Losses on other data do not compare, so their history ends. Its best checkpoint is still kept."""
        if data != self.val_data and self.val_losses:
            say("the validation data has changed, so the best checkpoint and any plateau are counted from here")
            if self.best_step:
                self.earlier_bests.append(self.best_step)
            self.val_losses, self.evaluated_at, self.stalls = [], -1, 0
        self.val_data = data

    def note_evaluation(self, val_loss: float | None) -> None:
        self.evaluated_at = self.step
        if val_loss is not None:
            self.val_losses.append((self.step, val_loss))
            self.stalls = sum(step > (self.best_step or 0) for step, _ in self.val_losses)

    @property
    def evaluated(self) -> bool:
        last_loss_at = self.val_losses[-1][0] if self.val_losses else None  # all that format 1 tells
        return self.step in (self.evaluated_at, last_loss_at)


@dataclass
class Checkpoint:
    """A saved step whose files have been checked."""

    folder: Path
    manifest: dict[str, Any]

    @cached_property
    def state(self) -> State:
        return State(**self.manifest["state"])

    def tensors(self, kind: str) -> Tensors:
        return Tensors([self.folder / name for name in sorted(self.manifest["files"]) if name.startswith(kind)])

    def weights(self, base: Weights, saved: Tensors | None = None) -> Weights:
        """All of the model: what is `saved` here, and the frozen weights of the `base` that the run began from."""
        saved = self.tensors("model") if saved is None else saved
        frozen = self.manifest.get("frozen")
        if frozen is None:  # format 1: all of the base, but for the head that a reward model replaces
            frozen = [name for name in base if name != "lm_head.weight" or "score.weight" not in saved]
        weights = {name: base[name] for name in frozen if name in base}
        return weights | {plain_name(name): partial(saved.__getitem__, name) for name in saved}


class RotatedAway(Exception):
    """A run that trains on has removed the checkpoint that was being opened."""


def fingerprint(file: Path) -> list[int]:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return [file.stat().st_size, crc]


def manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc": None}, sort_keys=True).encode())


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_atomically(folder / "manifest.json", json.dumps(manifest | {"crc": manifest_crc(manifest)}))


def saved_steps(run: Path) -> dict[int, Path]:
    """The run's checkpoints, oldest first."""
    found = (path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in found))


def open_checkpoint(folder: Path, kinds: tuple[str, ...]) -> Checkpoint | None:
    """The checkpoint, if its manifest and its files of these kinds are as they were written."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        damaged = ["manifest.json"] if manifest["crc"] != manifest_crc(manifest) else []
        if not damaged and manifest["format"] > FORMAT:
            raise UserError(f"{folder} has format {manifest['format']}, from a newer trainlet; upgrade trainlet")
        files = manifest["files"].items()
        damaged = damaged or [
            name for name, mark in files if name.startswith(kinds) and fingerprint(folder / name) != mark
        ]
    except FileNotFoundError as error:
        damaged = [Path(error.filename).name]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError):
        damaged = ["manifest.json"]
    if damaged and not folder.exists():
        raise RotatedAway
    if damaged:
        warn(f"{folder / damaged[0]} is damaged or missing; trying the checkpoint before it")
        return None
    return Checkpoint(folder, manifest)


def find_checkpoint(run: Path, which: str = "last", kinds: tuple[str, ...] = ("model",)) -> Checkpoint:
    """The newest sound checkpoint (`last`), the one with the lowest validation loss (`best`), or a given step's."""
    while True:
        with suppress(RotatedAway):
            return choose_checkpoint(run, which, kinds)


def choose_checkpoint(run: Path, which: str, kinds: tuple[str, ...]) -> Checkpoint:
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"{run} has no checkpoint yet; wait for its first, or go on with init_from=resume")
    if which not in ("last", "best"):
        if int(which) not in steps:
            raise UserError(f"{run} has no checkpoint of step {which}; it has {', '.join(map(str, steps))}")
        steps = {int(which): steps[int(which)]}
    for folder in reversed(steps.values()):
        if newest := open_checkpoint(folder, kinds):
            best = steps.get(newest.state.best_step or -1, folder)
            return (which == "best" and best != folder and open_checkpoint(best, kinds)) or newest
    raise UserError(f"{run} has no sound checkpoint; restore one, or start again: init_from=scratch overwrite=true")
