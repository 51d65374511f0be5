"""The cache, which holds what is made from data files, and the hashes that name things in it."""

import hashlib
import json
import os
from pathlib import Path

from data.formats import kind
from storage.atomic import cached, write_atomically


def cache_folder(setting: str | None) -> Path:
    usual = os.environ.get("TRAINLET_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "trainlet")
    folder = Path(setting or usual).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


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
    """Real text that every Python has: its language reference."""
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak into the validation split.
    text = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    return cached(cache / f"python-reference-{digest(text)}.txt", lambda path: path.write_text(text, "utf-8"))
