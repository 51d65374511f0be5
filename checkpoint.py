"""Writing the run folder. Its checkpoints appear whole or not at all; resume.py reads them, on any number of ranks.

run.json, config.yaml, vocabulary.json           the architecture, every setting, and the tokenizer
checkpoints/step-00000500/manifest.json          the loop's state, the optimiser's values that are no tensors,
                                                 the names of frozen weights, and each file's size and CRC-32
                          model-R.safetensors    rank R's rows of each weight and buffer, named "NAME@FIRST_ROW"
                          optim-R.safetensors    the same for the optimiser's tensors, as "/state/NAME/KEY@FIRST_ROW"
"""

import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

import utils
from optim import Strategy
from utils import UserError, gather, rank, read_json, require

RUN_FORMAT, CHECKPOINT_FORMAT = 2, 3
PATIENCE = 2  # seconds to wait for a run's lock: a killed predecessor may still be on its way out


class State(BaseModel):
    """What the loop carries from step to step, besides tensors."""

    step: int = 0  # finished updates
    rows: int = 0  # sequences used, which is the position in the data
    earlier_rows: int = 0  # that a fork's parents took from other data
    tokens: int = 0
    seconds: float = 0.0
    metrics: dict = {}  # this step's line of the log
    evaluations: list = []  # the steps that have had one
    val_losses: list = []  # (step, loss) of those on today's validation rows
    val_data: str = ""  # a fingerprint of these rows
    stalls: int = 0  # evaluations since the best one
    kept: list = []  # steps whose checkpoints are never removed
    recent_losses: list = []  # for telling a spike
    spikes: list = []  # (step, the loss at which it will have healed)
    schedule: dict = {}  # see continuation.py
    scaler: dict = {}
    objective: dict = {}

    @property
    def best_step(self) -> int | None:
        return min(((loss, step) for step, loss in self.val_losses if step), default=(0, None))[1]

    @property
    def evaluated(self) -> bool:
        return self.evaluations[-1:] == [self.step]


def run_folder(out_dir: str, root: str) -> Path:
    """`out_dir` inside `root`, unless it is absolute or is the path of a run as it stands."""
    folder = Path(root).expanduser() / Path(out_dir).expanduser()
    if Path(out_dir, "run.json").exists() and not folder.exists():
        folder = Path(out_dir)
    if (folder / ".replaced").exists():
        require("reuse:recover")(folder)
    return folder


def saved_steps(run: Path) -> dict[int, Path]:
    """The run's checkpoints, oldest first."""
    found = sorted(run.glob("checkpoints/step-*"))
    return {int(path.name[5:]): path for path in found if re.fullmatch(r"step-\d{8,}", path.name)}


def claim(folder: Path) -> Any:
    """The folder's lock, for a `with`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return utils.locked(folder / ".lock", PATIENCE)
    except TimeoutError:
        raise UserError(f"another process is training in {folder}; stop it, or choose another out_dir") from None


def write_settings(folder: Path, record: dict, sections: dict, resumed: bool) -> None:
    """Both files are written before either takes its place, so a full disk changes neither."""
    texts = {"config.yaml": yaml.safe_dump(sections, sort_keys=False), "run.json": json.dumps(record, indent=1)}
    # A new folder needs run.json first, to be known as a run. A resume's settings are those of config.yaml.
    last, first = reversed(texts) if resumed else texts
    with utils.replacing(folder / last) as temporary:
        temporary.write_text(texts[last])
        utils.write_atomically(folder / first, texts[first])


def stored_tensors(model: nn.Module, but_for: Any = ()) -> dict:
    """Each parameter once, and the buffers that torch would save. `but_for` has names without peft's wrapping."""
    names = {name for name in model.state_dict() if name.replace(".base_layer.", ".") not in but_for}
    return {name: tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if name in names}


def fingerprint(file: Path) -> list[int]:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
        return [stream.tell(), crc]


def manifest_crc(manifest: dict) -> int:
    as_read = json.loads(json.dumps(manifest | {"crc": None}))
    return zlib.crc32(json.dumps(as_read, sort_keys=True).encode())


def write_manifest(folder: Path, manifest: dict) -> None:
    utils.write_atomically(folder / "manifest.json", json.dumps(manifest | {"crc": manifest_crc(manifest)}))


def save_tensors(tensors: dict, file: Path) -> None:
    """With the permissions that any new file gets there. safetensors alone would let only its owner read it."""
    file.touch()
    usual = file.stat().st_mode
    try:
        save_file(tensors, file)
    except SafetensorError as error:
        raise OSError(error) from None
    if file.stat().st_mode != usual:
        file.chmod(usual)
    utils.sync_to_disk(file)


class Saver(ThreadPoolExecutor):
    """Saves a model, but for its `frozen` weights, with its optimiser.

    It writes in its thread, from a copy on the host. Only an accelerator trains on meanwhile: a CPU has no spare core.
    """

    def __init__(self, folder: Path, strategy: Strategy, frozen: list[str], background: bool) -> None:
        super().__init__(max_workers=1)
        self.folder, self.strategy, self.frozen, self.background = folder, strategy, frozen, background
        self.pending = self.submit(lambda: None)

    def save(self, state: State) -> None:
        """Saving a step a second time only updates its `state`."""
        self.wait()
        strategy, shards, manifest = self.strategy, {}, {}
        if not gather(state.step in saved_steps(self.folder))[0]:
            weights = strategy.shards(stored_tensors(strategy.model, self.frozen))
            values, tensors = strategy.optimizer_state()
            shards = {"model": self.on_host(weights), "optim": self.on_host(tensors)}
            manifest = {"format": CHECKPOINT_FORMAT, "optimizer": values, "frozen": self.frozen}
        state.scaler = strategy.scaler.state_dict()
        self.pending = self.submit(self.write, state.model_copy(deep=True), shards, manifest)
        if not self.background:
            self.wait()

    def on_host(self, tensors: dict) -> dict:
        return {name: tensor.detach().to("cpu", copy=self.background).contiguous() for name, tensor in tensors.items()}

    def wait(self) -> None:
        """Raises the last save's failure."""
        self.pending.result()

    def write(self, state: State, shards: dict, manifest: dict) -> None:
        final = self.folder / "checkpoints" / f"step-{state.step:08d}"
        temporary = final.with_name(f".{final.name}.tmp")  # one for all ranks; the run's lock keeps others out
        try:
            files = {}
            for kind, tensors in shards.items():
                if tensors:
                    temporary.mkdir(parents=True, exist_ok=True)
                    file = temporary / f"{kind}-{rank()}.safetensors"
                    save_tensors(tensors, file)
                    files[file.name] = fingerprint(file)
            for theirs in gather(files, self.strategy.save_group):
                files |= theirs
            if rank() == 0 and shards:
                self.commit(state, manifest | {"files": files}, temporary, final)
            elif rank() == 0:
                self.commit(state, read_json(final / "manifest.json"), final, final)
        except (OSError, UserError) as error:
            raise require("reuse:failed_save")(temporary, final, error) from None

    def commit(self, state: State, manifest: dict, written: Path, final: Path) -> None:
        cfg = self.strategy.cfg
        if not all((written / name).exists() for name in manifest["files"]):
            raise OSError("the ranks see different folders: put out_dir on a shared file system")
        write_manifest(written, manifest | {"state": state.model_dump()})
        utils.sync_to_disk(written)
        utils.rename(written, final)
        utils.sync_to_disk(final.parent)
        if cfg.overwrite and (state.step or not cfg.max_iters):
            require("reuse:drop_replaced")(self.folder)
        if cfg.save_weights and state.best_step in (state.step, None):
            require("resume:save_weights")(final, self.folder)

        # Only now do older checkpoints go.
        steps = saved_steps(self.folder)
        kept = {*list(steps)[-(cfg.save_total_limit or 2) :], *state.kept, *cfg.keep_steps, state.best_step}
        if cfg.always_save_checkpoint and not cfg.save_total_limit:
            kept.update(state.evaluations)
        for spike, _ in state.spikes:  # a step's loss is that of the weights one step earlier
            kept.add(max((step for step in steps if step < spike - 1), default=None))
        for step in steps.keys() - kept:
            with utils.optional(f"removing {steps[step]}"):
                utils.discard(steps[step])
