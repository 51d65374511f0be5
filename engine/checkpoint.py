"""Checkpoints: folders of safetensors files that appear whole or not at all, and load on any number of ranks.

checkpoints/step-00000500/manifest.json          format version, the loop's state, each file's size and CRC-32
                          model-R.safetensors    rank R's rows of each weight, named "NAME@FIRST_ROW"
                          optim-R.safetensors    the same for optimiser state, named "NAME/STATE@FIRST_ROW"
"""

import json
import re
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from storage.atomic import replacing, sync_to_disk, write_atomically
from storage.tensors import Tensors
from trainer_config import TrainerConfig
from utils import UserError, gather, rank, say

FORMAT = 1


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
            self.earlier_bests += [self.best_step] if self.best_step else []
            self.val_losses = []
        self.val_data = data

    @property
    def evaluated(self) -> bool:
        return bool(self.val_losses) and self.val_losses[-1][0] == self.step


@dataclass
class Checkpoint:
    folder: Path
    state: State

    def tensors(self, kind: str) -> Tensors:
        return Tensors(sorted(self.folder.glob(f"{kind}-*.safetensors")))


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
    return Checkpoint(folder, State(**manifest["state"]))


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


class Saver:
    """Copies tensors to host memory, and writes them in a thread while an accelerator trains on.

    A CPU has no core to spare for that, so without `background` it waits, and needs no copy.
    """

    def __init__(self, run: Path, config: TrainerConfig, resumed_at: int | None, background: bool) -> None:
        self.run, self.cfg, self.saved_step, self.background = run, config.training, resumed_at, background
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        timeout = timedelta(seconds=config.parallel.timeout)
        self.group = (
            dist.new_group(timeout=timeout, backend="gloo") if dist.is_initialized() else None
        )  # the thread's own

    def save(self, state: State, shards: dict[str, dict[str, Tensor]]) -> None:
        """Saving a step a second time only updates its `state`."""
        self.wait()
        fresh = shards if state.step != self.saved_step else {}
        copies = {
            kind: {
                name: tensor.detach().to("cpu", copy=self.background).contiguous() for name, tensor in tensors.items()
            }
            for kind, tensors in fresh.items()
        }
        self.saved_step = state.step
        self.pending = self.thread.submit(self.write, State(**asdict(state)), copies)
        if not self.background:
            self.wait()

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def check(self) -> None:
        """Raise a finished save's failure now, not at the next save."""
        if self.pending and self.pending.done():
            self.wait()

    def write(self, state: State, shards: dict[str, dict[str, Tensor]]) -> None:
        final = self.run / "checkpoints" / f"step-{state.step:08d}"
        scratch, failure = final.with_name(f".{final.name}.tmp"), None
        files: dict[str, list[int]] = {}
        try:
            for kind, tensors in shards.items():
                scratch.mkdir(parents=True, exist_ok=True)
                if tensors:
                    file = scratch / f"{kind}-{rank()}.safetensors"
                    save_file(tensors, file)
                    sync_to_disk(file)
                    files[file.name] = fingerprint(file)
                    tensors.clear()
        except (OSError, SafetensorError) as error:
            failure = str(error)
        reports = gather((files, failure), self.group)
        failure = next((problem for _, problem in reports if problem), None)
        if rank() == 0:
            try:
                if not failure:
                    files = {name: mark for written, _ in reports for name, mark in written.items()}
                    self.commit(state, scratch if shards else final, final, files)
            except (OSError, SafetensorError) as error:
                failure = str(error)
            shutil.rmtree(scratch, ignore_errors=True)
        if failure := gather(failure, self.group)[0]:
            raise UserError(f"could not save {final} ({failure}); earlier checkpoints are whole: make room and resume")

    def commit(self, state: State, folder: Path, final: Path, files: dict[str, list[int]]) -> None:
        files = files or json.loads((final / "manifest.json").read_bytes())["files"]
        if not all((folder / name).exists() for name in files):
            raise OSError("the ranks see different folders: put out_dir on a shared file system")
        manifest = {"format": FORMAT, "state": asdict(state), "files": files}
        write_atomically(folder / "manifest.json", json.dumps(manifest | {"crc": manifest_crc(manifest)}))
        sync_to_disk(folder)
        folder.rename(final)
        sync_to_disk(final.parent)
        if self.cfg.save_weights and state.best_step == state.step:
            with replacing(self.run / "best.safetensors") as path:
                save_file(dict(Checkpoint(final, state).tensors("model")), path)
        steps, limit = saved_steps(self.run), self.cfg.save_total_limit
        evaluated = {step for step, _ in state.val_losses if self.cfg.always_save_checkpoint}
        if self.cfg.always_save_checkpoint and state.earlier_bests:  # the history before that change is gone
            evaluated |= {step for step in steps if step < min(evaluated, default=state.step)}
        wanted = sorted({*list(steps)[-(limit or 2) :], *(evaluated & steps.keys())})
        for step in steps.keys() - {*wanted[-(limit or 0) :], state.best_step, *state.earlier_bests}:
            discard(steps[step])
