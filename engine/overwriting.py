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
OWN_FILE = re.compile(
    r"config\.yaml|vocabulary\.json|metrics\.(jsonl|png)|best\.safetensors"
    r"|checkpoints/step-\d{8,}(\.damaged(-\d+)?)?|[^./][^/]*/step-\d{8,}\.jsonl"
)
ROLES = ("base", "teacher", "reward_model")  # the models that a run holds on to
OWN_NAME = "|".join([OWN_FILE.pattern, *ROLES, r"run\.json|manifest\.json|step-.*|\.replaced"])  # in any subfolder


def own_files(folder: Path) -> list[Path]:
    """What a run has written, but for run.json. All else in its folder is the user's."""
    found = [*folder.glob("*"), *folder.glob("*/step-*")]
    files = [path for path in found if OWN_FILE.fullmatch(path.relative_to(folder).as_posix())]
    pinned = [folder / role for role in ROLES]
    return files + [path for path in pinned if (path / "origin.json").exists() or (path / "run.json").exists()]


def move(paths: list[Path], source: Path, target: Path) -> None:
    for path in paths:
        new = target / path.relative_to(source)
        new.parent.mkdir(parents=True, exist_ok=True)
        path.rename(new)


def clear_for_new_run(folder: Path) -> None:
    if saved_steps(folder):
        move([*own_files(folder), folder / "run.json"], folder, folder / REPLACED)
    elif (folder / "run.json").exists():  # a launch that never saved
        for path in own_files(folder):
            discard(path)


def drop_replaced(folder: Path) -> None:
    if (folder / REPLACED).exists():
        discard(folder / REPLACED)


def restore_replaced(folder: Path) -> None:
    """Bring the old run back, unless the new one has saved a step. The caller holds the lock."""
    old = folder / REPLACED
    if not old.exists():
        return
    if (old / "run.json").exists():
        if any(saved_steps(folder)):
            return drop_replaced(folder)
        for path in own_files(folder):
            discard(path)
        (old / "run.json").replace(folder / "run.json")
    move(own_files(old), old, folder)
    drop_replaced(folder)
    warn(f"the run that was to replace {folder} never saved a step, so the earlier run is back")


def settle(folder: Path) -> None:
    """Finish or undo an overwrite that was killed. One that is still under way is left alone."""
    if (folder / REPLACED).exists():
        with suppress(TimeoutError), locked(folder / ".lock", PATIENCE):
            restore_replaced(folder)
