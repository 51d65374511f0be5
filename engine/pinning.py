"""Keeping a model that a run depends on, inside the run's folder. engine/source.py opens it again."""

import json
import os
import shutil
from pathlib import Path

from storage.trained import TrainedModel, describe_files


def pin(source: TrainedModel, to: Path) -> None:
    """Make `to` open as exactly this model for good. A run may train on or be deleted, so its files are linked."""
    to.mkdir()
    if source.checkpoint is None:
        on_disk = Path(source.name).expanduser().is_dir()
        name, revision = (str(source.folder.resolve()), None) if on_disk else (source.name, source.folder.name)
        origin = {"name": name, "revision": revision, "files": describe_files(source.folder)}
        (to / "origin.json").write_text(json.dumps(origin))
        return
    saved = to / "checkpoints" / source.checkpoint.name
    saved.mkdir(parents=True)
    shutil.copy(source.checkpoint / "manifest.json", saved)
    for name in ("run.json", "vocabulary.json"):
        shutil.copy(source.folder / name, to)
    for file in source.checkpoint.glob("model-*"):
        try:
            os.link(file, saved / file.name)
        except OSError:  # another file system
            shutil.copy(file, saved)
    if source.base:
        pin(source.base, to / "base")
