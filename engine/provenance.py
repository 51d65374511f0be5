"""What a run was: each launch's command, packages and the code that it used, as a line of launches.jsonl."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from hashlib import sha1
from importlib.metadata import distributions
from typing import Any

from utils import HOME, world_size, write_atomically

PACKAGES = ["trainlet", "torch", "numpy", "tiktoken", "tokenizers", "transformers", "peft", "bitsandbytes", "triton"]
ROOT = __file__[: -len("engine/provenance.py")]  # HOME, or the copy of it that the Python API imports


def git(*arguments: str) -> str:
    """Its output; nothing without git, or outside a repository."""
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], cwd=HOME, capture_output=True, errors="replace").stdout


def recorder(launch: Any, step: int) -> Callable:
    """A listener that writes the line, and completes it as the run imports more. run.json gets the checksums."""
    path, record = launch.folder / "launches.jsonl", launch.record
    earlier = path.read_text() if launch.resumed and path.exists() else ""
    rewards = re.findall(r"(?m)^(.+\.py):", "\n".join(launch.config.reward_fn))
    versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
    line = {"time": time.strftime("%FT%T%z"), "step": step, "ranks": world_size(), "data": record["data"]}
    line |= {"arguments": record["arguments"], "python": sys.version, "versions": versions}
    line |= {"commit": git("rev-parse", "HEAD").strip(), "code": {}, "edits": {}}
    marks = record["code"] = line["code"]
    committed = git("ls-tree", "-r", "HEAD")

    def add_code() -> None:
        """Of each file newly in use, its diff from the commit; its whole text if git does not track it."""
        files = "\n".join(str(getattr(module, "__file__", "")) for module in list(sys.modules.values()))
        imported = re.findall(rf"(?m)^{re.escape(ROOT)}([\w/\\]+\.py)$", files)  # no virtual environment fits this
        for name in {"train.py", *imported, *map(os.path.abspath, rewards)} - set(marks):
            text = (HOME / name).read_bytes()
            marks[name] = zlib.crc32(text)
            entry = f"\t{name}\n"
            if sha1(b"blob %d\0%b" % (len(text), text)).hexdigest() + entry not in committed:
                line["edits"][name] = git("diff-index", "-p", "HEAD", name) if entry in committed else text.decode()

    def note_launch(event: str, row: dict) -> None:
        if not row or "val/loss" in row:  # at the start, each evaluation and the end
            add_code()
            write_atomically(path, earlier + json.dumps(line) + "\n")

    add_code()
    return note_launch
