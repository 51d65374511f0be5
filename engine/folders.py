"""Finding a run's folder, and reading its run.json."""

import json
from pathlib import Path
from typing import Any

from engine.settings import FIELDS, Settings
from trainer_config import Architecture, ModelConfig
from utils import UserError, warn

RUN_FORMAT = 1


def run_folder(out_dir: str, root: str) -> Path:
    """`out_dir` inside `root`, unless it is absolute or is the path of a run as it stands."""
    inside, typed = Path(root).expanduser() / Path(out_dir).expanduser(), Path(out_dir)
    return typed if (typed / "run.json").exists() and not inside.exists() else inside


def no_run(folder: Path, root: str) -> UserError:
    others = sorted(path.parent.name for path in Path(root).glob("*/run.json"))
    fix = f"set out_dir to one of {', '.join(others)}" if others else "set out_dir, or train first"
    return UserError(f"there is no run in {folder}; {fix}")


def read_record(run: Path) -> dict[str, Any]:
    try:
        record = json.loads((run / "run.json").read_bytes())
    except ValueError:
        raise UserError(f"{run / 'run.json'} is damaged; restore it from a backup") from None
    if record["format"] > RUN_FORMAT:
        raise UserError(f"{run} has format {record['format']}, from a newer trainlet; upgrade trainlet")
    # A switch that was added since is off for this run, whatever its preset says today.
    switches = {f"model.{name}": field.default for name, field in ModelConfig.model_fields.items()}
    record["settings"] = switches | record["settings"]
    architecture = Architecture.as_stored(record["architecture"])
    for name in architecture.keys() - Architecture.model_fields.keys():
        if value := architecture.pop(name):  # a switch that was off may go
            raise UserError(f"{run} was trained with {name}={value}, a key that trainer_config.py lacks; put it back")
    return record | {"architecture": architecture}


def known_settings(record: dict[str, Any]) -> Settings:
    """The run's stored settings, without keys that an edit has since taken out of trainer_config.py."""
    for key, value in record["settings"].items():
        if key not in FIELDS and value:
            warn(f"the run had {key}={value}, a key that trainer_config.py lacks")
    return {key: value for key, value in record["settings"].items() if key in FIELDS}
