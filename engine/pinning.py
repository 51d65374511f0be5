"""Keeping a model that a run depends on, inside the run's folder. engine/source.py opens it again."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from data.files import cache_folder, digest
from engine.checkpoint import fingerprint, write_manifest
from engine.overwriting import ROLES
from hf.folder_swap import link_or_copy
from storage.atomic import sync_to_disk, write_atomically
from storage.tensors import Tensors, save_tensors
from storage.trained import TrainedModel, describe_files
from utils import UserError


def pin(source: TrainedModel, to: Path) -> None:
    """Make `to` open as exactly this model for good. A run may train on or be deleted, so its files are linked."""
    to.mkdir()
    if source.checkpoint is None or source.saved is None:
        on_disk = Path(source.name).expanduser().is_dir()
        name, revision = (str(source.folder.resolve()), None) if on_disk else (source.name, source.folder.name)
        origin = {"name": name, "revision": revision, "files": describe_files(source.folder)}
        (to / "origin.json").write_text(json.dumps(origin))
    else:
        for name in ("run.json", "vocabulary.json"):
            shutil.copyfile(source.folder / name, to / name)
        pin_checkpoint(source.saved, source.manifest, to / "checkpoints" / source.checkpoint.name)
    if source.base:
        pin(source.base, to / "base")


def note_holder(run: Path) -> None:
    """Runs may lie anywhere, so the cache keeps a list of those that point to other models."""
    with suppress(OSError, UserError):  # only a precaution
        write_atomically(cache_folder(None) / f"{digest(str(run.resolve()))}.run", str(run.resolve()))


def run_that_needs(model: Path, roots: list[Path]) -> Path | None:
    """A run that points to the folder `model`, among those on that list and those in `roots`."""
    runs = [Path(note.read_text("utf-8")) for note in cache_folder(None).glob("*.run")]
    runs += [record.parent for root in roots for record in root.glob("*/run.json")]
    for run in runs:
        for pointer in (pointer for role in ROLES for pointer in (run / role).rglob("origin.json")):
            if json.loads(pointer.read_bytes()).get("name") == str(model):
                return run
    return None


def pin_checkpoint(saved: Tensors, manifest: dict[str, Any], to: Path) -> None:
    to.mkdir(parents=True)
    try:
        for file in saved.opened:
            link_or_copy(file, to / file.name)
    except FileNotFoundError:  # its run has trained on and removed it, but the files are still open
        for linked in list(to.iterdir()):
            linked.unlink()
        file = to / "model-0.safetensors"
        save_tensors(dict(saved), file)
        manifest = manifest | {"files": {file.name: fingerprint(file)}}
    for file in to.iterdir():
        sync_to_disk(file)
    write_manifest(to, manifest)
