"""Which files of a run folder are trainlet's, and how `overwrite=true` replaces them without risking both runs.

The old run waits in .replaced/ until the new one has saved a step. run.json is the last to move there and the first to
move back, so whoever finds .replaced/ after a kill can tell whose the other files are.
"""

import re
from contextlib import suppress
from pathlib import Path

from engine.checkpoint import saved_steps
from storage.atomic import discard
from storage.locks import locked
from utils import warn

REPLACED = ".replaced"
PATIENCE = 2  # seconds to wait for a run's lock: a killed predecessor may still be on its way out
SUBFOLDERS = ("checkpoints", "generations", "margins", "samples")  # each has its own .replaced/: it may be another disk
OWN_FILE = re.compile(
    r"config\.yaml|vocabulary\.json|launches\.jsonl|trace\.json|metrics\.(jsonl|png)|best\.safetensors"
    r"|step-\d{8,}(\.jsonl|\.damaged(-\d+)?)?"
)
ROLES = ("base", "teacher", "reward_model")  # the models that a run holds on to
OWN_NAME = "|".join([OWN_FILE.pattern, *ROLES, r"run\.json|manifest\.json|\.replaced"])


def is_pinned(path: Path) -> bool:
    """As engine/pinning.py writes it. A run that someone trained there has a config.yaml too."""
    return (path / "origin.json").exists() or ((path / "run.json").exists() and not (path / "config.yaml").exists())


def own_files(folder: Path) -> list[Path]:
    """What a run has written, but for run.json. All else in its folder is the user's."""
    found = [path for path in folder.glob("*") if not path.name.startswith("step-")]
    found += [path for name in SUBFOLDERS for path in folder.glob(f"{name}/step-*")]
    return [path for path in found if OWN_FILE.fullmatch(path.name) or (path.name in ROLES and is_pinned(path))]


def has_weights(folder: Path) -> bool:
    return any(path.parent.name == "checkpoints" or path.name == "best.safetensors" for path in own_files(folder))


def waiting_rooms(folder: Path) -> list[Path]:
    """The folder's own comes last, as it is the sign that there are any."""
    rooms = [*(folder / name / REPLACED for name in SUBFOLDERS), folder / REPLACED]
    return [room for room in rooms if room.exists()]


def set_aside(folder: Path) -> None:
    if has_weights(folder):
        (folder / REPLACED).mkdir(exist_ok=True)
        for path in [*own_files(folder), folder / "run.json"]:
            (path.parent / REPLACED).mkdir(exist_ok=True)
            path.rename(path.parent / REPLACED / path.name)


def drop_unsaved(folder: Path) -> None:
    """What is left of a launch that never saved, once a new one has written its settings and vocabulary."""
    for path in own_files(folder):
        if path.name not in ("config.yaml", "vocabulary.json"):
            discard(path)


def drop_replaced(folder: Path) -> None:
    for room in waiting_rooms(folder):
        discard(room)


def restore_replaced(folder: Path) -> bool:
    """Bring the old run back, unless the new one has saved a step. Returns whether. The caller holds the lock."""
    old = folder / REPLACED
    if not old.exists():
        return False
    if (old / "run.json").exists():
        if any(saved_steps(folder)):
            drop_replaced(folder)
            return False
        for path in own_files(folder):
            discard(path)
        (old / "run.json").replace(folder / "run.json")
    for room in waiting_rooms(folder):
        for path in list(room.iterdir()):
            path.rename(room.parent / path.name)
        room.rmdir()
    warn(f"the run that was to replace {folder} never saved a step, so the earlier run is back")
    return True


def settle(folder: Path) -> None:
    """Finish or undo an overwrite that was killed. One that is still under way is left alone."""
    if (folder / REPLACED).exists():
        with suppress(TimeoutError), locked(folder / ".lock", PATIENCE):
            restore_replaced(folder)
