"""Where the trainer's files are: in the package, but for a core that `trainlet init core=true` has copied."""

from pathlib import Path

PACKAGE = Path(__file__).parent
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent  # an editable install runs the checkout
CORE = ("train", "model", "trainer_config")
MODULES = (*CORE, "utils", "sample", "data", "engine", "hf", "layers", "objectives", "storage", "tools")
MARK = ".trainlet-core"  # without it, a model.py in the user's folder is none of ours
SET_UP = "import trainlet.flat  # finds the rest of the trainer, where it is installed\n"


def find_source(module: str, folder: Path) -> Path | None:
    """The file of a module such as `engine.run`, for a user who works in `folder`."""
    if module in CORE and (folder / MARK).exists() and (folder / f"{module}.py").exists():
        return folder / f"{module}.py"
    path = HOME.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()), None)
