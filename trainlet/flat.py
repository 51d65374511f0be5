"""Importing this makes `utils`, `model` and the rest mean the trainer's, with the user's copy of the core."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

from trainlet.places import CORE, HOME, MARK, find_source

SCRIPT_FOLDER = Path(sys.argv[0]).resolve().parent
FOLDER = SCRIPT_FOLDER if (SCRIPT_FOLDER / MARK).exists() else Path.cwd()


class CoreFinder:
    """Asked before sys.path, which leads to the installed core."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, find_source(name, FOLDER)) if name in CORE else None


sys.path.insert(0, str(HOME))
sys.meta_path.insert(0, CoreFinder)
