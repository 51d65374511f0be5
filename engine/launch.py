"""From a command line to a Run: which config a launch ends up with, and what it starts from."""

import os
import uuid
from pathlib import Path
from typing import Any

from engine import settings
from engine.checkpoint import saved_steps
from engine.choices import Objectives, unknown_choices
from engine.effects import check_effect
from engine.folders import RUN_FORMAT, check_out_dir, is_run, no_run, read_record, run_folder
from engine.overwriting import settle
from engine.run import Run
from engine.settings import Settings, make_config, merge, only, peek_recipe, read_recipe
from storage.trained import TrainedModel
from trainer_config import TrainerConfig
from utils import UserError, require, say, warn

Launch = tuple[TrainerConfig, dict[str, Any], TrainedModel | None]  # the config, run.json so far, the starting model


def open_run(argv: list[str], objectives: Objectives, usage: str | None = None, writes: bool = True) -> Run:
    """Settle the config from the recipe, the arguments and, on a resume, the run itself."""
    keys = "\n\n".join(f"{name}:\n{settings.describe(section)}" for name, section in settings.SECTIONS.items())
    settings.exit_with_help(argv, f"{usage}\n{keys}")
    recipes, pairs = settings.split_arguments(argv)
    paths = [settings.find_recipe(name) for name in recipes or ["config.yaml"]]
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} are both given as the recipe; keep one")
    path, again = paths[0], "resume" in map(str.lower, pairs.values())
    try:
        overrides = settings.read_overrides(pairs)
        place = only(
            peek_recipe(path) | overrides, "training.out_dir", "outputs.pretrained_models", "training.init_from"
        )
        root, init_from = place.outputs.pretrained_models, place.training.init_from
        folder = run_folder(place.training.out_dir, root)
        settle(folder)
        resumed = init_from in ("resume", "auto") and is_run(folder) and bool(saved_steps(folder))
        again = resumed or init_from == "resume"
        if again and not ("training.out_dir" in overrides and is_run(folder)):
            settings.parse_recipe(path)  # it has to say where the run is
        if again and not is_run(folder):
            raise no_run(folder, root)
        parent = None
        forks = (peek_recipe(path) | overrides).get("training.fork")
        is_unsaved_fork = again and not resumed and "parent" in read_record(folder)
        if is_unsaved_fork or (forks and not resumed):
            from engine.fork import launch_fork

            recipe_forks = forks and "training.fork" not in overrides
            named = path if recipes or recipe_forks else None
            config, record, start, parent = launch_fork(folder, named, overrides, place, objectives, bool(forks))
        elif again:
            asked_by = path if recipes or "training.init_from" not in overrides else None
            config, record, start = launch_again(folder, asked_by, overrides, place, objectives)
        else:
            config, record, start = first_launch(folder, path, read_recipe(path), overrides, objectives)
    except UserError as error:
        from engine.diagnosis import with_all_problems

        inherits = again or pairs.keys() & {"fork", "training.fork"}
        raise with_all_problems(error, None if inherits else path, pairs, objectives) from None
    cfg = config.training
    writes = writes and not (cfg.eval_only or cfg.dry_run)
    if cfg.eval_only and not (resumed or start or parent) and saved_steps(folder):
        raise UserError(f"eval_only would score new random weights; add init_from=resume to score {folder}")
    if cfg.overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("overwrite=true would wipe the run at each of torchrun's restarts; use init_from=auto")
    if writes and cfg.tensorboard:
        require("tensorboard")
    if writes and not resumed:
        check_out_dir(folder, config)
    run = Run(folder, config, record, resumed, start, writes, argv, parent)
    if is_run(folder):
        run.claim()
    return run


def objective_of(given: Settings, objectives: Objectives) -> Any:
    cfg = only(given, "training.objective", "training.optimizer", "training.lr_schedule").training
    if problems := list(unknown_choices(cfg, objectives)):
        raise UserError(*problems)
    return objectives[cfg.objective]


def checked_config(given: Settings, objectives: Objectives, origins: dict[str, str]) -> TrainerConfig:
    """With the objective's own defaults and checks, and with names that the code knows."""
    objective = objective_of(given, objectives)
    config = make_config(objective.defaults | given, origins)
    objective.check_config(config)
    return config


def starting_point(
    folder: Path, recipe: Settings, overrides: Settings, objectives: Objectives, origins: dict[str, str]
) -> tuple[TrainerConfig, TrainedModel | None]:
    """The config of a run at its first step, and the model that `init_from` names."""
    given = merge(recipe, overrides)
    if given.get("training.init_from", "scratch") != "scratch":
        from engine.inherit import inherit, open_start

        start = open_start(given, folder, objective_of(given, objectives).reward_head)
        dialled_for = {"model.n_embd": start.arch.n_embd, "model.tie_embeddings": start.arch.tie_embeddings}
        given = merge(recipe, overrides, dialled_for)
        config = checked_config(inherit(start, given, overrides, origins), objectives, origins)
        say(f"starting from {start.checkpoint or start.name}, which brings its own shape and tokenizer")
        return config, start
    config = checked_config(given, objectives, origins)
    if config.adapter.lora_rank or config.adapter.continue_adapter:
        raise UserError("an adapter needs a trained model under it; set init_from=RUN_OR_HUB_ID")
    for key in ("freeze_decoder", "train_last_blocks"):
        if getattr(config.adapter, key):
            raise UserError(f"{key} would freeze random weights; set init_from=RUN_OR_HUB_ID")
    if config.adapter.train_modules:
        warn("train_modules leaves all other weights random for good; init_from=RUN_OR_HUB_ID gives trained ones")
    return config, None


def first_launch(folder: Path, path: Path, recipe: Settings, overrides: Settings, objectives: Objectives) -> Launch:
    if (recipe | overrides).get("training.init_from") == "auto":  # nothing to resume: start as the recipe says
        first = recipe.get("training.init_from", "scratch")
        overrides = overrides | {"training.init_from": "scratch" if first in ("auto", "resume") else first}
    origins = {key: f"{path}: " for key in recipe.keys() - overrides.keys()}
    config, start = starting_point(folder, recipe, overrides, objectives, origins)
    check_effect(config, recipe, overrides, objectives[config.training.objective].idle_keys(config))
    record: dict[str, Any] = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd()}
    record |= {"recipe": str(path.resolve()), "recipe_values": recipe, "overridden": sorted(overrides)}
    return config, record, start


def launch_again(
    folder: Path, asked_by: Path | None, overrides: Settings, place: TrainerConfig, objectives: Objectives
) -> Launch:
    """`asked_by` is the recipe, if the command names it or it is what says to resume."""
    from engine import resume
    from engine.source import open_source

    record = read_record(folder)
    stored = resume.stored_settings(record)
    path, recipe = resume.recipe_to_follow(record, stored, folder, asked_by, overrides)
    given, origins = resume.edited_settings(record, stored, folder, path, recipe, overrides)
    where = {"training.out_dir": place.training.out_dir, "outputs.pretrained_models": place.outputs.pretrained_models}
    where["training.init_from"] = stored["training.init_from"]
    config = checked_config(given | where, objectives, origins)
    changes = resume.allowed_changes(stored | where, config, folder)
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
