"""From a command line to a Run: which config a launch ends up with, and what it starts from."""

import os
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from engine import settings
from engine.checkpoint import saved_steps
from engine.folders import RUN_FORMAT, no_run, read_record, run_folder
from engine.run import Run
from engine.settings import Settings, check_effect, make_config, merge, only, read_recipe
from storage.trained import TrainedModel
from trainer_config import TrainerConfig
from utils import UserError, say

Objectives = Mapping[str, Any]  # objectives.OBJECTIVES, whose classes say what each needs of the config
Launch = tuple[TrainerConfig, dict[str, Any], TrainedModel | None]  # the config, run.json so far, the starting model


def open_run(argv: list[str], objectives: Objectives, usage: str | None = None, writes: bool = True) -> Run:
    """Settle the config from the recipe, the arguments and, on a resume, the run itself."""
    keys = "\n\n".join(f"{name}:\n{settings.describe(section)}" for name, section in settings.SECTIONS.items())
    settings.exit_with_help(argv, f"{usage}\n{keys}")
    recipes, pairs = settings.split_arguments(argv)
    paths = [settings.find_recipe(name) for name in recipes or ["config.yaml"]]
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} are both given as the recipe; keep one")
    recipe, overrides = read_recipe(paths[0]), settings.read_overrides(pairs)
    place = only(recipe | overrides, "training.out_dir", "outputs.pretrained_models", "training.init_from")
    root, init_from = place.outputs.pretrained_models, place.training.init_from
    folder = run_folder(place.training.out_dir, root)
    if init_from == "resume" and not (folder / "run.json").exists():
        raise no_run(folder, root)
    resumed = init_from in ("resume", "auto") and bool(saved_steps(folder))
    if resumed or init_from == "resume":
        config, record, start = launch_again(folder, paths[0] if recipes else None, overrides, place, objectives)
    else:
        config, record, start = first_launch(folder, paths[0], recipe, overrides, objectives)
    cfg = config.training
    writes = writes and not (cfg.eval_only or cfg.dry_run)
    if cfg.eval_only and not (resumed or start) and saved_steps(folder):
        raise UserError(f"eval_only would score new random weights; add init_from=resume to score {folder}")
    if cfg.overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("overwrite=true would wipe the run at each of torchrun's restarts; use init_from=auto")
    if writes and not resumed and saved_steps(folder) and not cfg.overwrite:
        raise UserError(f"{folder} already holds a run; pass init_from=resume, another out_dir, or overwrite=true")
    if writes and not (folder / "run.json").exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds files that are not a run; choose another out_dir")
    run = Run(folder, config, record, resumed, start, writes, FileLock(folder / ".lock"))
    if (folder / "run.json").exists():
        run.claim()
    return run


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key} is {value!r}, but should be one of {', '.join(choices)}")


def objective_of(given: Settings, objectives: Objectives) -> Any:
    name = only(given, "training.objective").training.objective
    check_choice("training.objective", name, objectives)
    return objectives[name]


def checked_config(given: Settings, objectives: Objectives, origins: dict[str, str]) -> TrainerConfig:
    """With the objective's own defaults and checks, and with names that the code knows."""
    objective = objective_of(given, objectives)
    config = make_config(objective.defaults | given, origins)
    cfg = config.training
    if cfg.optimizer != "adamw":
        from engine.optimizers import OPTIMIZERS

        check_choice("training.optimizer", cfg.optimizer, ["adamw", *OPTIMIZERS])
    if cfg.lr_schedule not in ("cosine", "cosine_with_min_lr"):
        from engine.schedules import SCHEDULES

        check_choice("training.lr_schedule", cfg.lr_schedule, ["cosine", *SCHEDULES])
    objective.check_config(config)
    return config


def starting_point(
    folder: Path, given: Settings, overrides: Settings, objectives: Objectives, origins: dict[str, str]
) -> tuple[TrainerConfig, TrainedModel | None]:
    """The config of a run at its first step, and the model that `init_from` names."""
    if given.get("training.init_from", "scratch") != "scratch":
        from engine.inherit import inherit, open_start

        start = open_start(given, folder, objective_of(given, objectives).reward_head)
        config = checked_config(inherit(start, given, overrides, origins), objectives, origins)
        say(f"starting from {start.checkpoint or start.name}, which brings its own shape and tokenizer")
        return config, start
    config = checked_config(given, objectives, origins)
    if config.adapter.lora_rank or config.adapter.continue_adapter:
        raise UserError("an adapter needs a trained model under it; set init_from=RUN_OR_HUB_ID")
    if config.adapter.freeze_decoder:
        raise UserError("freeze_decoder would freeze random weights; set init_from=RUN_OR_HUB_ID")
    return config, None


def first_launch(folder: Path, path: Path, recipe: Settings, overrides: Settings, objectives: Objectives) -> Launch:
    if (recipe | overrides).get("training.init_from") == "auto":  # nothing to resume: start as the recipe says
        first = recipe.get("training.init_from", "scratch")
        overrides = overrides | {"training.init_from": "scratch" if first in ("auto", "resume") else first}
    origins = {key: f"{path}: " for key in recipe.keys() - overrides.keys()}
    config, start = starting_point(folder, merge(recipe, overrides), overrides, objectives, origins)
    check_effect(config, recipe, overrides, objectives[config.training.objective].idle_keys(config))
    record: dict[str, Any] = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd()}
    record |= {"recipe": str(path.resolve()), "recipe_values": recipe, "overridden": sorted(overrides)}
    return config, record, start


def launch_again(
    folder: Path, named_recipe: Path | None, overrides: Settings, place: TrainerConfig, objectives: Objectives
) -> Launch:
    from engine import resume
    from engine.source import open_source

    record = read_record(folder)
    stored = resume.stored_settings(record)
    path, recipe = resume.read_recipe_again(record, folder, named_recipe, place.outputs.pretrained_models)
    given, origins = resume.edited_settings(record, stored, folder, path, recipe, overrides)
    where = {"training.out_dir": place.training.out_dir, "outputs.pretrained_models": place.outputs.pretrained_models}
    where["training.init_from"] = stored["training.init_from"]
    config = checked_config(given | where, objectives, origins)
    changes = resume.allowed_changes(make_config(stored | where), config, folder)
    changed_overrides = {key: value for key, value in overrides.items() if key in changes}
    check_effect(config, {}, changed_overrides, objectives[config.training.objective].idle_keys(config))
    for key, change in changes.items():
        say(f"{key}: {change}")
    given |= where | resume.moved_files(config, Path(record["cwd"]))
    record |= {"recipe": path, "recipe_values": recipe, "overridden": sorted({*record["overridden"], *overrides})}
    if saved_steps(folder):
        start = open_source(str(folder / "base")) if record["partial"] else None
        return checked_config(given, objectives, origins), record, start
    say(f"{folder} has no checkpoint yet, so it starts from the beginning")
    config, start = starting_point(folder, given, {}, objectives, {})
    carried_over = ("format", "id", "cwd", "recipe", "recipe_values", "overridden")
    return config, {key: record[key] for key in carried_over}, start
