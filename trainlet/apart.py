"""Importing the trainer without taking the names `utils`, `model` and `data` from the program that calls it.

Its modules are loaded as `trainlet.inner.utils` and so on, and their imports of each other are rewritten to match.
"""

import ast
import importlib
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from trainlet.places import CORE, HOME, MODULES, find_source

INNER = "trainlet.inner"


class Renamer(ast.NodeTransformer):
    """Rewrites the imports of one file."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and node.module.partition(".")[0] in MODULES and not node.level:
            node.module = f"{INNER}.{node.module}"
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.AST]:
        lines: list[ast.AST] = []
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if top in MODULES:  # as Python does, import all of `a.b`, and without `as` bind `a`
                lines.append(ast.Import([ast.alias(f"{INNER}.{alias.name}", alias.asname or top)]))
                lines += [] if alias.asname else [ast.Import([ast.alias(f"{INNER}.{top}", top)])]
            elif alias.name != "trainlet.flat":
                lines.append(ast.Import([alias]))
        return [ast.copy_location(line, node) for line in lines or [ast.Pass()]]


class Loader(SourceFileLoader):
    """It neither reads nor writes __pycache__, whose code has the plain imports."""

    def get_code(self, fullname: str) -> CodeType:
        tree = Renamer().visit(ast.parse(self.get_data(self.path), self.path))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


class Finder:
    """Finds the modules under INNER. `core` is the text of the core's files, as they were when those were loaded."""

    def __init__(self) -> None:
        self.folder = Path.cwd()
        self.core: dict[Path, bytes] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == INNER:
            return ModuleSpec(name, None, is_package=True)
        file = find_source(name.removeprefix(f"{INNER}."), self.folder) if name.startswith(f"{INNER}.") else None
        return spec_from_file_location(name, file, loader=Loader(name, str(file))) if file else None


FINDER = Finder()
sys.meta_path.insert(0, FINDER)


def trainer_module(name: str) -> ModuleType:
    """A module such as `train`. An edit to the core since the last call counts, as one in a notebook should."""
    files = {file: file.read_bytes() for part in CORE if (file := find_source(part, Path.cwd()))}
    is_installed_core = all(file.parent == HOME for file in files)
    if is_installed_core and getattr(sys.modules.get("utils"), "HOME", None) == HOME and INNER not in sys.modules:
        return importlib.import_module(name)  # the caller uses the flat names too, and may have added an objective
    if files != FINDER.core:
        FINDER.folder, FINDER.core = Path.cwd(), files
        for loaded in [loaded for loaded in sys.modules if loaded.startswith(f"{INNER}.")]:
            if loaded != f"{INNER}.utils":  # whose UserError the caller may have named already
                del sys.modules[loaded]
                vars(sys.modules[INNER]).pop(loaded.removeprefix(f"{INNER}."), None)
    return importlib.import_module(f"{INNER}.{name}")
