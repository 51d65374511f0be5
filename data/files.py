"""The cache of what is made from data files, the hashes that name things in it, and how such work is reported."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import default_text
from data.formats import kind
from utils import UserError, digest, locked, remove, replacing, write_atomically

progress: Any = partial(tqdm, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)


@contextmanager
def explaining(problem: str, fix: str, kinds: Any = Exception) -> Iterator[None]:
    """Makes one line of what a library raises. Most have no base class for their errors."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        reason = " ".join(re.sub(r"\(Request ID.*\)|for url:? \S+", "", str(error)).split())[:400]
        raise UserError(f"{problem} ({reason}); {fix}") from None


def cache_folder(setting: str | None) -> Path:
    usual = os.environ.get("TRAINLET_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "trainlet")
    folder = Path(setting or usual).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def clear_temporary(folder: Path, of: str) -> None:
    """Remove what interrupted writers left in `folder`, on their way to a name that matches the pattern `of`."""
    for path in list(folder.glob(".*.tmp")):
        if re.fullmatch(rf"\.({of})\.[0-9a-f]{{12}}\.tmp", path.name):
            remove(path)


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """The file or folder `path`, made by `make` if it is missing. Of several processes, one works and the rest wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with locked(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                clear_temporary(path.parent, of=re.escape(path.name))
                with replacing(path) as temporary:
                    make(temporary)
    return path


def content_hash(files: list[Path], cache: Path) -> str:
    """A hash of the files' bytes and kinds. It is remembered for as long as they are not touched."""
    stats = [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    memo = cache / f"{digest(stats)}.hash"
    if not memo.exists():
        hashes = []
        for file in files:
            with file.open("rb") as stream:
                hashes.append((kind(file), hashlib.file_digest(stream, "sha256").hexdigest()))
        write_atomically(memo, digest(hashes))
    return memo.read_text()


def default_corpus(cache: Path) -> Path:
    text = default_text()
    return cached(cache / f"python-reference-{digest(text)}.txt", lambda path: path.write_text(text, "utf-8"))
