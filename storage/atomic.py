"""Writing and removing files so that they appear, and go, whole or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from storage.locks import locked
from utils import UserError


def scratch_beside(path: Path) -> Path:
    """A hidden name that is nobody else's. A process id would not do, as those repeat between nodes."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")


def remove(path: Path) -> None:
    """On NFS a folder cannot go while someone reads in it. It is then left for the next `clear_scratch`."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Rename first, so that a kill halfway leaves nothing that looks whole."""
    remove(path.rename(scratch_beside(path)))


def clear_scratch(folder: Path, of: str) -> None:
    """Remove what interrupted writers left in `folder`, on their way to a name that matches the pattern `of`."""
    pattern = re.compile(rf"\.({of})\.[0-9a-f]{{12}}\.tmp")
    for path in list(folder.glob(".*.tmp")):
        if pattern.fullmatch(path.name):
            remove(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write. It takes the place of `path` only when it is whole and on disk."""
    scratch = scratch_beside(path)
    try:
        yield scratch
        sync_to_disk(scratch)
        scratch.replace(path)
    except OSError as error:
        raise cannot_write(path, error) if error.filename in (None, str(scratch)) else error from None
    finally:
        remove(scratch)


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path} ({error.strerror or error}); make room or allow it, and run this again")


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "backslashreplace")


def sync_to_disk(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """The file or folder `path`, made by `make` if it is missing. Of several processes, one works and the rest wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with locked(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                clear_scratch(path.parent, of=re.escape(path.name))
                with replacing(path) as scratch:
                    make(scratch)
    return path
