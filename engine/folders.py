"""Finding a run's folder, and reading its run.json."""

import json
import os
from pathlib import Path
from typing import Any

from data.listing import holds_visibly
from engine.checkpoint import saved_steps
from engine.overwriting import has_weights, own_files
from engine.settings import FIELDS, Settings
from trainer_config import Architecture, ModelConfig, TrainerConfig
from utils import UserError, warn

RUN_FORMAT = 1


def run_folder(out_dir: str, root: str) -> Path:
    """`out_dir` inside `root`, unless it is absolute or is the path of a run as it stands."""
    inside, typed = Path(root).expanduser() / Path(out_dir).expanduser(), Path(out_dir)
    return typed if (typed / "run.json").exists() and not inside.exists() else inside


def load_record(run: Path) -> dict[str, Any] | None:
    """The folder's run.json, if trainlet wrote it. Other tools use that name too."""
    try:
        record = json.loads((run / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        if saved_steps(run):
            raise UserError(f"{run / 'run.json'} is damaged; restore it from a backup") from None
        return None
    is_ours = isinstance(record, dict) and record.keys() >= {"format", "architecture", "recipe_values"}
    if is_ours and record["format"] > RUN_FORMAT:
        raise UserError(f"{run} has format {record['format']}, from a newer trainlet; upgrade trainlet")
    return record if is_ours else None


def is_run(folder: Path) -> bool:
    return load_record(folder) is not None


def no_run(folder: Path, root: str) -> UserError:
    for theirs in (folder, Path(os.path.relpath(folder, root))):
        if (theirs / "ckpt.pt").exists():
            return UserError(
                f"{theirs} holds a ckpt.pt of nanoGPT's, which is no run; start from it: init_from={theirs}"
            )
    others = sorted(path.parent.name for path in Path(root).glob("*/run.json"))
    fix = f"set out_dir to one of {', '.join(others)}" if others else "set out_dir, or train first"
    return UserError(f"there is no run in {folder}; {fix}")


def check_out_dir(folder: Path, config: TrainerConfig) -> None:
    """A new run must not take the place of files that are not its own, nor mix with those that it reads."""
    if not is_run(folder) and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds files that are not a run; choose another out_dir")
    if saved_steps(folder) and not config.training.overwrite:
        raise UserError(f"{folder} already holds a run; pass init_from=resume, another out_dir, or overwrite=true")
    if has_weights(folder) and not config.training.overwrite:
        raise UserError(
            f"{folder} has weights but no checkpoint; put that back, or pass another out_dir or overwrite=true"
        )
    names = config.data.train + config.data.val + config.data.dev
    for source in config.data.sources.values():
        names += source.train + source.val + source.dev
    replaced = [path.resolve() for path in own_files(folder)]
    for name in names + config.evaluation.tasks + config.evaluation.prompts:
        path = Path(name).expanduser().resolve()
        if holds_visibly(path, folder):
            raise UserError(f"{folder} lies in {name}, which would then be read as data; choose another out_dir")
        if any(own.is_relative_to(path) or own.match(str(path)) for own in replaced):
            raise UserError(f"{name} is a part of the run that this one replaces; choose another out_dir")


def read_record(run: Path) -> dict[str, Any]:
    record = load_record(run)
    if record is None:
        raise UserError(f"{run} holds no run of trainlet's; name one that does")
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
