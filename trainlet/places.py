"""Where the trainer's files are: in the wheel, in a checkout, or in the user's copy."""

from pathlib import Path

from trainlet import UserError

IN_WHEEL = Path(__file__).with_name("trainer")
INSTALLED = IN_WHEEL if IN_WHEEL.exists() else IN_WHEEL.parents[1]  # an editable install runs the checkout
FOLDERS = (".", "configs", "data", "engine", "hf", "layers", "objectives", "tools")
MARK = Path(".trainlet-core")  # without it, a model.py in the user's folder is none of ours
OLD_COPY = (
    f"this copy of the core is from an older trainlet; move {MARK}, train.py, model.py and trainer_config.py away, "
    "run `trainlet init core=true`, and make your edits again"
)


def find_home() -> Path:
    """The folder of the trainer that is to run."""
    if not MARK.exists():
        return INSTALLED
    if "trainer_config" in MARK.read_text():  # an older mark lists the three files of its copy
        raise UserError(OLD_COPY)
    return Path.cwd()


def source_files(home: Path, kind: str = "py") -> list[Path]:
    return sorted(file.relative_to(home) for folder in FOLDERS for file in home.glob(f"{folder}/[!.]*.{kind}"))
