"""Importing the trainer without taking the names `utils`, `model` and `data` from the program that calls it.

Its files are written to a temporary package, line for line but with that package's name in their imports of each other.
Python imports them as it does any others, also late, so threads, torch.compile and a loaded model need no care.
"""

import gc
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import trainlet
from trainlet.places import INSTALLED, find_home, source_files

SCRATCH = TemporaryDirectory(prefix="trainlet-")
trainlet.__path__.append(SCRATCH.name)


def find_require() -> Callable:
    """The `utils.require` of the trainer as its files now stand, which gives any "module:name" of it."""
    home = find_home()
    if getattr(sys.modules.get("utils"), "HOME", None) == home == INSTALLED:
        return sys.modules["utils"].require  # the caller uses the flat names too, and may have added an objective
    return import_renamed(home, *((file, (home / file).read_bytes()) for file in source_files(home)))


@cache
def import_renamed(home: Path, *sources: tuple[Path, bytes]) -> Callable:
    """An edit makes a new package, and models that were loaded before it keep theirs."""
    folder = Path(mkdtemp(dir=SCRATCH.name))
    package = f"trainlet.{folder.name}"
    ours = "|".join({re.escape(file.with_suffix("").parts[0]) for file, _ in sources})
    rules = {
        rf'(?m)(^ *from |find_spec\(")(?=({ours})\b)': rf"\1{package}.",
        rf"(?m)^( *import )(?=({ours})\b\S* as )": rf"\1{package}.",
        rf"(?m)^( *)import (({ours})\b[\w.]*)": rf"\1import {package}.\2; from {package} import \3",
    }
    for file, source in sources:
        text = source.decode(errors="replace").replace("Path(__file__)", f"Path({str(home / file)!r})")
        for pattern, replacement in rules.items():
            text = re.sub(pattern, replacement, text)
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(text.encode())
    invalidate_caches()
    utils = vars(import_module(f"{package}.utils"))
    gc.unfreeze()  # utils.py froze every object, the caller's garbage too
    plain = utils["require"]
    utils["require"] = lambda name: plain(re.sub(rf"^(?=({ours})\b)", f"{package}.", name))
    return utils["require"]
