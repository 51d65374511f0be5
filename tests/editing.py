"""A copy of the source to make a user's edits in."""

import importlib
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from helpers import ROOT

PACKAGES = ["data", "engine", "hf", "layers", "objectives", "tools"]
FILES = [file.stem for file in ROOT.glob("*.py")]


def ours(module):
    return module.partition(".")[0] in [*PACKAGES, *FILES, "helpers"]


class Copy:
    def __init__(self):
        self.root = Path("copy").resolve()
        for package in PACKAGES:
            shutil.copytree(ROOT / package, self.root / package, ignore=shutil.ignore_patterns("__pycache__"))
        (self.root / "tests").mkdir()
        for file in [*FILES, "tests/helpers"]:
            shutil.copy(ROOT / f"{file}.py", self.root / f"{file}.py")

    def replace(self, file, old, new, times=1):
        path = self.root / file
        text = path.read_text("utf-8")
        assert text.count(old) == times, f"{file} holds {old!r} {text.count(old)} times"
        path.write_text(text.replace(old, new), "utf-8")
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)

    def append(self, file, text):
        with (self.root / file).open("a", encoding="utf-8") as stream:
            stream.write(text)

    def add_after(self, file, line, new):
        self.replace(file, line, f"{line}\n{new}")

    @contextmanager
    def running(self):
        """Yields the copy's tests/helpers.py. Until the block ends, every import of trainlet is one of the copy."""
        originals = {name: sys.modules.pop(name) for name in list(sys.modules) if ours(name)}
        sys.path[:0] = [str(self.root), str(self.root / "tests")]
        importlib.invalidate_caches()
        try:
            helpers = importlib.import_module("helpers")
            assert Path(helpers.train_script.__file__).parent == self.root
            yield helpers
        finally:
            del sys.path[:2]
            for name in list(filter(ours, sys.modules)):
                del sys.modules[name]
            sys.modules.update(originals)
