"""What a run was: each launch's command, commit, edits and packages, as a line of launches.jsonl."""

import json
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any

from utils import HOME, world_size, write_atomically

PACKAGES = ["trainlet", "torch", "numpy", "tiktoken", "tokenizers", "transformers", "peft", "bitsandbytes", "triton"]
MAIN_FILES = ["train.py", "model.py", "optim.py", "trainer_config.py"]
SOURCE = ["*.py", "data/*.py", "engine/*.py", "hf/*.py", "layers/*.py", "objectives/*.py"]


def code_marks() -> dict[str, int]:
    """A checksum of each source file."""
    return {str(file.relative_to(HOME)): zlib.crc32(file.read_bytes()) for glob in SOURCE for file in HOME.glob(glob)}


def git(*arguments: str) -> str:
    """Its output; nothing without git, or outside a repository."""
    if not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], cwd=HOME, capture_output=True, errors="replace").stdout


def describe_code() -> dict:
    """The commit and the diff from it, with new source files. Without git, the main files are given whole."""
    if not git("ls-files", "model.py"):
        return {"files": {name: (HOME / name).read_text("utf-8") for name in MAIN_FILES}}
    plain = ["--no-optional-locks", "diff", "--no-color", "--no-ext-diff"]
    diff = git(*plain, "HEAD", "--", "*.py", "*.yaml")
    for name in git("ls-files", "--others", "--exclude-standard", *SOURCE[1:]).splitlines():
        diff += git(*plain, "--no-index", "/dev/null", name)
    return {"commit": git("rev-parse", "HEAD").strip(), "diff": diff}


def recorder(launch: Any, step: int) -> Callable:
    """A listener that adds the line when the run starts. run.json gets the checksums."""
    path, record = launch.folder / "launches.jsonl", launch.record
    record["code"] = code_marks()

    def note_launch(event: str, row: dict) -> None:
        if event == "start":
            versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
            line = {"time": time.strftime("%FT%T%z"), "step": step, "ranks": world_size(), "data": record["data"]}
            line |= {"arguments": record["arguments"], "versions": versions | {"python": sys.version.split()[0]}}
            earlier = path.read_text() if path.exists() else ""
            write_atomically(path, earlier + json.dumps(line | describe_code()) + "\n")

    return note_launch
