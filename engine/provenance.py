"""What a run was: each launch's command, commit, edits and packages, and whether the code has changed since."""

import inspect
import json
import platform
import subprocess
import zlib
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from model import Model
from storage.atomic import write_atomically
from utils import HOME, say, world_size

PACKAGES = ["trainlet", "torch", "numpy", "tiktoken", "tokenizers", "transformers", "peft", "bitsandbytes", "triton"]
FOLDERS = ["data", "engine", "hf", "layers", "objectives", "storage"]
CORE = Path(inspect.getfile(Model)).parent  # HOME, or where `trainlet init core=true` wrote


def source_files() -> dict[str, Path]:
    files = [HOME / "utils.py", *(file for folder in FOLDERS for file in HOME.glob(f"{folder}/*.py"))]
    core = {name: CORE / name for name in ("train.py", "model.py", "trainer_config.py") if (CORE / name).exists()}
    return core | {file.relative_to(HOME).as_posix(): file for file in files}


def code_marks() -> dict[str, int]:
    return {name: zlib.crc32(file.read_bytes()) for name, file in source_files().items()}


def say_what_changed(before: dict[str, int], now: dict[str, int], since: str = "this run's last launch") -> None:
    if before and (changed := sorted(name for name in before | now if before.get(name) != now.get(name))):
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        say(f"note: the code has changed since {since}: {', '.join(changed[:5])}{more}")


def git(*arguments: str) -> str:
    """Its output; nothing without git, or outside a repository."""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=CORE, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def describe_code() -> dict[str, Any]:
    """The commit and the diff from it, new source files too. A copied core that git does not hold is given whole."""
    if not git("ls-files", "model.py"):
        copied = {name: file for name, file in source_files().items() if file.parent == CORE != HOME}
        return {"commit": None, "files": {name: file.read_text("utf-8") for name, file in copied.items()}}
    plain = ["diff", "--no-color", "--no-ext-diff"]
    diff = git(*plain, "HEAD", "--", "*.py", "*.yaml")
    new = git("ls-files", "-z", "--others", "--exclude-standard", "--", *(f"{name}/*.py" for name in FOLDERS))
    for name in filter(None, new.split("\0")):
        diff += git(*plain, "--no-index", "--", "/dev/null", name)
    return {"commit": git("rev-parse", "HEAD").strip(), "diff": diff}


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def note_launch(folder: Path, arguments: list[str], step: int, data: str) -> None:
    """Add a line to the run's launches.jsonl."""
    launch = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "step": step, "arguments": arguments}
    launch |= {"cwd": str(Path.cwd()), "ranks": world_size(), "data": data, "versions": package_versions()}
    path = folder / "launches.jsonl"
    earlier = path.read_text("utf-8") if path.exists() else ""
    write_atomically(path, earlier + json.dumps(launch | describe_code()) + "\n")
