"""Replacing a folder of files by a new version of it, and keeping what else its owner has put there."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from storage.atomic import clear_scratch, discard, remove, scratch_beside, sync_to_disk


def set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def finish_swap(folder: Path) -> None:
    """After a kill between the two renames, the old version comes back."""
    if set_aside(folder).exists() and folder.exists():
        discard(set_aside(folder))
    elif set_aside(folder).exists():
        set_aside(folder).rename(folder)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


@contextmanager
def replacing_folder(folder: Path, is_outdated: Callable[[str], bool], keystones: tuple[str, ...]) -> Iterator[Path]:
    """Yield an empty folder to fill, which then takes the place of `folder`. Old files stay unless `is_outdated`.

    A mount point or the current folder cannot be swapped. There the files move in one by one, and the `keystones`,
    without which nothing loads the folder, are missing until all others are in.
    """
    in_place = os.path.ismount(folder) or Path.cwd().is_relative_to(folder)
    beside = folder / folder.name if in_place else folder
    beside.parent.mkdir(parents=True, exist_ok=True)
    clear_scratch(beside.parent, of=re.escape(folder.name))
    new = scratch_beside(beside)
    new.mkdir()
    try:
        yield new
        for file in new.iterdir():
            sync_to_disk(file)
        if in_place:
            move_in(new, folder, is_outdated, keystones)
        else:
            swap(new, folder, is_outdated)
    finally:
        remove(new)


def swap(new: Path, folder: Path, is_outdated: Callable[[str], bool]) -> None:
    if folder.exists():
        replaced = [path.name for path in folder.iterdir() if is_outdated(path.name) or (new / path.name).exists()]

        def left_behind(parent: str, names: list[str]) -> list[str]:
            return replaced if Path(parent) == folder else []

        shutil.copytree(folder, new, symlinks=True, ignore=left_behind, copy_function=link_or_copy, dirs_exist_ok=True)
        folder.rename(set_aside(folder))
    try:
        new.rename(folder)
    finally:
        finish_swap(folder)


def move_in(new: Path, folder: Path, is_outdated: Callable[[str], bool], keystones: tuple[str, ...]) -> None:
    for name in keystones:
        (folder / name).unlink(missing_ok=True)
    for path in list(folder.iterdir()):
        if is_outdated(path.name) and not (new / path.name).exists():
            path.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.name in keystones):
        file.replace(folder / file.name)
