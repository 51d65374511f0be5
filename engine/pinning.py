"""Keeping a model that a run depends on, inside the run's folder. engine/source.py opens it again."""

import json
import shutil
from pathlib import Path
from typing import Any

from engine.checkpoint import fingerprint, write_manifest
from storage.atomic import sync_to_disk
from storage.folder_swap import link_or_copy
from storage.tensors import Tensors, save_tensors
from storage.trained import TrainedModel, describe_files


def pin(source: TrainedModel, to: Path) -> None:
    """Make `to` open as exactly this model for good. A run may train on or be deleted, so its files are linked."""
    to.mkdir()
    if source.checkpoint is None or source.saved is None:
        on_disk = Path(source.name).expanduser().is_dir()
        name, revision = (str(source.folder.resolve()), None) if on_disk else (source.name, source.folder.name)
        origin = {"name": name, "revision": revision, "files": describe_files(source.folder)}
        (to / "origin.json").write_text(json.dumps(origin))
        return
    for name in ("run.json", "vocabulary.json"):
        shutil.copyfile(source.folder / name, to / name)
    pin_checkpoint(source.saved, source.manifest, to / "checkpoints" / source.checkpoint.name)
    if source.base:
        pin(source.base, to / "base")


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
