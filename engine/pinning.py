"""Keeping a model that a run depends on, inside the run's folder. engine/source.py opens it again."""

import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

from checkpoint import fingerprint, write_manifest
from data.files import cache_folder
from engine.source import TrainedModel, describe_files, open_source
from resume import Checkpoint, read_record, write_tensors
from reuse import ROLES
from settings import Launch
from utils import UserError, digest, read_json, replacing, sync_to_disk, write_atomically


class KeptModels:
    """The models that a run needs besides its own. `start` is the one that it began from, if this launch needs it."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.start = launch, launch.start
        self.kept: dict[str, TrainedModel] = {}  # by role
        if launch.origin and launch.record["partial"]:
            self.start = self.keep("base")
        if self.start:  # for export, by when that model may be gone
            launch.record["base_dtype"] = self.start.dtype
        elif launch.origin:
            launch.record["base_dtype"] = read_record(launch.origin).get("base_dtype")

    def keep(self, role: str, name: str = "") -> TrainedModel:
        """The model `name`, or else the starting model. Every resume gets the one that the first launch got."""
        folder, origin = self.launch.folder, self.launch.origin
        if role in self.kept:
            return self.kept[role]
        if origin and (origin / role).exists():
            source = open_source(str(origin / role))
        else:
            source = open_source(name, self.launch.config.pretrained_models) if name else self.start
        if source is None:
            raise UserError("this objective needs a trained model; set init_from=RUN_OR_HUB_ID")
        if not self.launch.resumed and source.reads_from(folder):
            raise UserError(f"{folder} cannot be both the {role} and out_dir; choose another out_dir")
        self.kept[role] = source
        return source

    def write(self) -> None:
        """Into the run's folder."""
        folder = self.launch.folder
        for role, source in self.kept.items():
            if not (self.launch.resumed and (folder / role).exists()):
                # Runs may lie anywhere, so the cache keeps a list of those that point to other models.
                with suppress(OSError, UserError):  # only a precaution
                    place = str(folder.resolve())
                    write_atomically(cache_folder(None) / f"{digest(place)}.run", place)
                with replacing(folder / role) as temporary:
                    pin(source, temporary)


def pin(source: TrainedModel, to: Path) -> None:
    """Make `to` open as exactly this model for good. A run may train on or be deleted, so its files are linked."""
    to.mkdir()
    if source.checkpoint is None:
        on_disk = Path(source.name).expanduser().is_dir()
        name, revision = (str(source.folder.resolve()), None) if on_disk else (source.name, source.folder.name)
        origin = {"name": name, "revision": revision, "files": describe_files(source.folder)}
        (to / "origin.json").write_text(json.dumps(origin))
    else:
        for name in ("run.json", "vocabulary.json"):
            shutil.copyfile(source.folder / name, to / name)
        pin_checkpoint(source.checkpoint, to / "checkpoints" / source.checkpoint.folder.name)
    if source.base:
        pin(source.base, to / "base")


def run_that_needs(model: Path, roots: list[Path]) -> Path | None:
    """A run that points to the folder `model`, among those that the cache lists and those in `roots`."""
    runs = [Path(note.read_text("utf-8")) for note in cache_folder(None).glob("*.run")]
    runs += [record.parent for root in roots for record in root.glob("*/run.json")]
    for run, role in itertools.product(runs, ROLES):
        for pointer in (run / role).rglob("origin.json"):
            if read_json(pointer).get("name") == str(model):
                return run
    return None


def pin_checkpoint(checkpoint: Checkpoint, to: Path) -> None:
    manifest = checkpoint.manifest
    to.mkdir(parents=True)
    try:
        for file in checkpoint.files("model"):
            (to / file.name).hardlink_to(file)
    except OSError:  # another file system; or its run has trained on and removed the files, which are still open
        for linked in list(to.iterdir()):
            linked.unlink()
        file = to / "model-0.safetensors"
        write_tensors(checkpoint.saved, file)
        manifest = manifest | {"files": {file.name: fingerprint(file)}}
    for file in to.iterdir():
        sync_to_disk(file)
    write_manifest(to, manifest)
