"""Replacing the files of an export, and keeping what else its owner has put in the folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from data.files import clear_temporary
from utils import UserError, remove, sync_to_disk, temporary_beside

CONFIG_FILES = ("config.json", "adapter_config.json")  # nothing loads a folder that lacks them


@contextmanager
def replacing_folder(folder: Path, outdated: list[Path]) -> Iterator[Path]:
    """Yield an empty folder to fill. Once its files are on disk, they take the place of the `outdated` ones."""
    # Inside an existing folder, which may be a mount point: a rename cannot cross file systems.
    new = temporary_beside(folder / folder.name if folder.exists() else folder)
    try:
        clear_temporary(new.parent, of=re.escape(folder.name))
        new.mkdir(parents=True)
        yield new
        for file in new.iterdir():
            sync_to_disk(file)
        if folder.exists():
            move_in(new, folder, outdated)
        else:
            new.rename(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder} ({error}); make room or allow it, and run this again") from None
    finally:
        remove(new)


def move_in(new: Path, folder: Path, outdated: list[Path]) -> None:
    """The config goes first and comes last, so that a kill never leaves a mixture of two models that loads."""
    for file in [*(folder / name for name in CONFIG_FILES), *outdated]:
        file.unlink(missing_ok=True)
    for file in sorted(new.iterdir(), key=lambda file: file.name in CONFIG_FILES):
        file.replace(folder / file.name)
