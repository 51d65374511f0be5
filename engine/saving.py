"""How a checkpoint reaches the disk, and which older ones then go. engine/checkpoint.py has the format."""

import json
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.checkpoint import FORMAT, Checkpoint, State, fingerprint, saved_steps, write_manifest
from engine.optimizer_state import OptimizerState
from engine.overwriting import drop_replaced
from engine.weights import model_shards
from storage.atomic import discard, remove, sync_to_disk
from storage.tensors import save_tensors
from trainer_config import TrainerConfig
from utils import UserError, gather, rank, say

Shards = dict[str, dict[str, Tensor]]  # for "model" and for "optim", the tensors that this rank writes


class Saver:
    """Saves a model, but for its `frozen` weights, with its optimiser and scaler. It never removes the steps in `keep`.

    It copies their tensors to host memory, and writes them in a thread while an accelerator trains on.
    A CPU has no core to spare for that, so there it waits, and needs no copy.
    """

    def __init__(
        self,
        folder: Path,
        config: TrainerConfig,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        frozen: list[str],
        background: bool,
        keep: Collection[int] = (),
    ) -> None:
        self.folder, self.cfg, self.background = folder, config.training, background
        self.model, self.scaler, self.frozen, self.keep = model, scaler, frozen, keep
        self.optimizer = OptimizerState(model, optimizer)
        self.saved_step: int | None = None
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.group = None  # the thread's own
        if dist.is_initialized():
            self.group = dist.new_group(timeout=timedelta(seconds=config.parallel.timeout), backend="gloo")

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *error: object) -> None:
        """Also after an error, a save that is under way ends before the folder's lock is given up."""
        self.thread.shutdown()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Give the optimiser and the scaler their saved state. The model has its weights already."""
        is_own = checkpoint.folder.parent.parent == self.folder
        say(f"{'resuming' if is_own else 'forking'} from {checkpoint.folder}")
        self.optimizer.load(checkpoint)
        if checkpoint.state.scaler:
            self.scaler.load_state_dict(checkpoint.state.scaler)
        self.saved_step = checkpoint.state.step if is_own else None

    def save(self, state: State) -> None:
        """Saving a step a second time only updates its `state`."""
        self.wait()
        shards: Shards = {}
        manifest: dict[str, Any] = {}
        if state.step != self.saved_step:
            tensors, values = self.optimizer.save()
            shards["model"] = on_host(model_shards(self.model, set(self.frozen)), copy=self.background)
            shards["optim"] = on_host(tensors, copy=self.background)
            manifest = {"format": FORMAT, "optimizer": values, "frozen": self.frozen}
        self.saved_step = state.step
        snapshot = replace(State(**asdict(state)), scaler=self.scaler.state_dict())
        self.pending = self.thread.submit(self.write, snapshot, shards, manifest)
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

    def write(self, state: State, shards: Shards, manifest: dict[str, Any]) -> None:
        final = self.folder / "checkpoints" / f"step-{state.step:08d}"
        scratch = scratch_folder(final)
        files, failure = {}, None
        try:
            files = write_shards(shards, scratch)
        except OSError as error:
            failure = str(error)
        reports = gather((files, failure), self.group)
        failure = next((problem for _, problem in reports if problem), None)
        if rank() == 0:
            try:
                if not failure and shards:
                    files = {name: mark for written, _ in reports for name, mark in written.items()}
                    self.commit(state, manifest | {"files": files}, scratch, final)
                elif not failure:
                    self.commit(state, json.loads((final / "manifest.json").read_bytes()), final, final)
            except OSError as error:
                failure = str(error)
            except UserError as error:  # from writing the manifest
                failure = str(error.__context__)
            remove(scratch)
        if failure := gather(failure, self.group)[0]:
            raise UserError(f"could not save {final} ({failure}); earlier checkpoints are whole: make room and resume")

    def commit(self, state: State, manifest: dict[str, Any], written: Path, final: Path) -> None:
        if not all((written / name).exists() for name in manifest["files"]):
            raise OSError("the ranks see different folders: put out_dir on a shared file system")
        manifest = manifest | {"state": asdict(state)}
        write_manifest(written, manifest)
        sync_to_disk(written)
        written.rename(final)
        sync_to_disk(final.parent)
        if state.step or not self.cfg.max_iters:
            drop_replaced(self.folder)
        self.prune(state)
        if self.cfg.save_weights and state.best_step in (state.step, None):
            scratch = scratch_folder(final)
            scratch.mkdir()
            save_tensors(dict(Checkpoint(final, manifest).tensors("model")), scratch / "best.safetensors")
            sync_to_disk(scratch / "best.safetensors")
            (scratch / "best.safetensors").replace(self.folder / "best.safetensors")

    def prune(self, state: State) -> None:
        steps, limit = saved_steps(self.folder), self.cfg.save_total_limit
        wanted = set(list(steps)[-(limit or 2) :])
        if self.cfg.always_save_checkpoint:
            evaluated = {step for step, _ in state.val_losses}
            wanted |= {step for step in steps if step in evaluated or step % self.cfg.eval_interval == 0}
            if state.earlier_bests:  # the history before the validation data changed is gone
                wanted |= {step for step in steps if step < min(evaluated, default=state.step)}
        kept = {*(sorted(wanted)[-limit:] if limit else wanted), *self.keep, state.best_step, *state.earlier_bests}
        for spike, _ in state.spikes:  # a step's loss is that of the weights one step earlier
            kept.add(max((step for step in steps if step < spike - 1), default=None))
        for step in steps.keys() - kept:
            discard(steps[step])


def scratch_folder(final: Path) -> Path:
    """All ranks write into the same one. The run's lock keeps everyone else out."""
    return final.with_name(f".{final.name}.tmp")


def on_host(tensors: dict[str, Tensor], copy: bool) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, so those are copied in any case."""
    moved, seen = {}, set()
    for name, tensor in tensors.items():
        on_cpu = tensor.detach().to("cpu", copy=copy).contiguous()
        memory = on_cpu.untyped_storage().data_ptr()
        moved[name] = on_cpu.clone() if memory in seen else on_cpu
        seen.add(memory)
    return moved


def write_shards(shards: Shards, folder: Path) -> dict[str, list[int]]:
    """Returns each file's fingerprint, and empties `shards` as it goes, to free their memory."""
    files = {}
    for kind, tensors in shards.items():
        folder.mkdir(parents=True, exist_ok=True)
        if tensors:
            file = folder / f"{kind}-{rank()}.safetensors"
            save_tensors(tensors, file)
            sync_to_disk(file)
            files[file.name] = fingerprint(file)
            tensors.clear()
    return files
