"""Checkpoints: folders of safetensors files that appear whole or not at all, and load on any number of ranks.

checkpoints/step-00000500/manifest.json          format version, the loop's state, each file's size and CRC-32,
                                                 the optimiser's other state, and the names of the frozen weights
                          model-R.safetensors    rank R's rows of each weight and buffer, named "NAME@FIRST_ROW"
                          optim-R.safetensors    the same for optimiser state, named "NAME/STATE@FIRST_ROW"

Format 1 is the same without buffers, and without `optimizer` and `frozen` in the manifest.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from storage.tensors import Tensors, Weights
from storage.trained import plain_name
from utils import UserError, say

FORMAT = 2


@dataclass
class State:
    """What the loop carries from step to step, besides tensors."""

    step: int = 0  # finished updates
    rows: int = 0  # sequences used, which is the position in the data
    tokens: int = 0
    seconds: float = 0.0
    val_losses: list[tuple[int, float]] = field(default_factory=list)  # (step, loss) of every evaluation
    val_data: str = ""  # what they were measured on
    earlier_bests: list[int] = field(default_factory=list)  # by validation data that has since changed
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
            self.val_losses = []
        self.val_data = data

    @property
    def evaluated(self) -> bool:
        return bool(self.val_losses) and self.val_losses[-1][0] == self.step


@dataclass
class Checkpoint:
    """A saved step whose files have been checked."""

    folder: Path
    state: State
    optimizer: dict[str, Any] = field(default_factory=dict)  # see engine/optimizer_state.py
    frozen: list[str] | None = None  # the weights that it leaves to the run's base; format 1 does not say

    def tensors(self, kind: str) -> Tensors:
        return Tensors(sorted(self.folder.glob(f"{kind}-*.safetensors")))

    def weights(self, base: Weights) -> Weights:
        """All of the model: what is saved here, and the frozen weights of the `base` that the run began from."""
        saved = self.tensors("model")
        frozen = self.frozen
        if frozen is None:  # all of the base, but for the head that a reward model replaces
            frozen = [name for name in base if name != "lm_head.weight" or "score.weight" not in saved]
        weights = {name: base[name] for name in frozen if name in base}
        return weights | {plain_name(name): partial(saved.__getitem__, name) for name in saved}


def fingerprint(file: Path) -> list[int]:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return [file.stat().st_size, crc]


def manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "crc": None}, sort_keys=True).encode())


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
    if damaged:
        say(f"warning: {folder / damaged[0]} is damaged or missing; trying the checkpoint before it")
        return None
    return Checkpoint(folder, State(**manifest["state"]), manifest.get("optimizer", {}), manifest.get("frozen"))


def find_checkpoint(run: Path, which: str = "last", kinds: tuple[str, ...] = ("model",)) -> Checkpoint:
    """The newest sound checkpoint (`last`), the one with the lowest validation loss (`best`), or a given step's."""
    steps = saved_steps(run)
    if which not in ("last", "best"):
        if int(which) not in steps:
            raise UserError(f"{run} has no checkpoint of step {which}; it has {', '.join(map(str, steps))}")
        steps = {int(which): steps[int(which)]}
    for folder in reversed(steps.values()):
        if newest := open_checkpoint(folder, kinds):
            best = steps.get(newest.state.best_step or -1, folder)
            return (which == "best" and best != folder and open_checkpoint(best, kinds)) or newest
    raise UserError(f"{run} has no sound checkpoint; restore one, or start again: init_from=scratch overwrite=true")


def discard(folder: Path) -> None:
    """Rename first, so that a kill halfway leaves nothing that looks like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.tmp")))
