"""From a command line to a Run: which config a launch ends up with, and what it starts from."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

import yaml

from engine import settings
from engine.checkpoint import saved_steps
from engine.run import Run
from engine.settings import Settings, flatten, make_config, merge, read_recipe, show
from engine.source import RUN_FORMAT, no_run, open_source, read_record, run_folder
from trainer_config import ModelConfig, TrainerConfig
from utils import UserError, parse_yaml, say

THIS_LAUNCH_ONLY = ("training.eval_only", "training.dry_run", "training.overwrite", "data.show_example")
# What the saved weights, optimiser state and tokenizer depend on.
FIXED = re.compile(
    r"model\.(?!aux_loss_coef).*|adapter\.(?!lora_dropout).*|distill\.teacher|grpo\.group_size"
    r"|training\.(bias|layer_sharing|block_size|objective|optimizer)"
    r"|data\.(tokenizer|bpe_vocab_size|add_tokens|chat_template)"
)
ADJUSTABLE = ("rope_scaling", "rope_theta", "aux_loss_coef", "vision_encoder", "image_size")  # on a trained model


def open_run(argv: list[str], usage: str | None = None, writes: bool = True) -> Run:
    """Settle the config from the recipe, the arguments and, on a resume, the run itself."""
    keys = "\n\n".join(f"{name}:\n{settings.describe(section)}" for name, section in settings.SECTIONS.items())
    settings.exit_with_help(argv, f"{usage}\n{keys}")
    recipes, pairs = settings.split_arguments(argv)
    paths = [settings.find_recipe(name) for name in recipes or ["config.yaml"]]
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} are both given as the recipe; keep one")
    recipe, overrides = read_recipe(paths[0]), settings.read_overrides(pairs)
    given = recipe | overrides
    place = make_config(
        {
            key: given[key]
            for key in ("training.out_dir", "outputs.pretrained_models", "training.init_from")
            if key in given
        }
    )
    root, init_from = place.outputs.pretrained_models, place.training.init_from
    folder = run_folder(place.training.out_dir, root)
    if init_from == "resume" and not (folder / "run.json").exists():
        raise no_run(folder, root)
    if init_from == "resume" or (saved_steps(folder) and init_from == "auto"):
        run = resumed_run(folder, paths[0] if recipes else None, overrides, place)
    else:
        if init_from == "auto":  # nothing to resume: start as the recipe says
            first = recipe.get("training.init_from", "scratch")
            overrides["training.init_from"] = "scratch" if first in ("auto", "resume") else first
        origins = {key: f"{paths[0]}: " for key in recipe.keys() - overrides.keys()}
        run = fresh_run(folder, merge(recipe, overrides), overrides, origins)
        settings.check_effect(run.config, recipe, overrides)
        run.record |= {"recipe": str(paths[0].resolve()), "recipe_values": recipe, "overridden": sorted(overrides)}
    cfg = run.config.training
    run.writes = writes and not (cfg.eval_only or cfg.dry_run)
    if cfg.eval_only and not (run.resumed or run.start) and saved_steps(folder):
        raise UserError(f"eval_only would score new random weights; add init_from=resume to score {folder}")
    if cfg.overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("overwrite=true would wipe the run at each of torchrun's restarts; use init_from=auto")
    if run.writes and not run.resumed and saved_steps(folder) and not cfg.overwrite:
        raise UserError(f"{folder} already holds a run; pass init_from=resume, another out_dir, or overwrite=true")
    if run.writes and not (folder / "run.json").exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds files that are not a run; choose another out_dir")
    if (folder / "run.json").exists():
        run.claim()
    return run


def fresh_run(folder: Path, given: Settings, overrides: Settings, origins: dict[str, str]) -> Run:
    record = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd()}
    name = given.get("training.init_from", "scratch")
    if name == "scratch":
        config = make_config(given, origins)
        if config.adapter.lora_rank or config.adapter.continue_adapter:
            raise UserError("an adapter needs a trained model under it; set init_from=RUN_OR_HUB_ID")
        return Run(folder, config, record)
    start = open_source(name, given.get("outputs.pretrained_models", "runs"))
    if start.folder.resolve() == folder.resolve() and not given.get("training.eval_only"):
        raise UserError(f"{folder} is both init_from and out_dir; use init_from=resume, or another out_dir")
    if start.arch.reward_head and given.get("training.objective") != "reward":
        raise UserError(f"{name} is a reward model, which writes no text; set objective=reward, or start from another")
    theirs = start.arch.model_dump()
    inherited = {f"model.{key}": theirs[key] for key in ModelConfig.model_fields}
    inherited |= {"training.bias": theirs["bias"], "training.layer_sharing": theirs["layer_sharing"]}
    inherited["data.tokenizer"] = start.config.data.tokenizer if start.config else name
    adjustable = tuple(f"model.{key}" for key in (ADJUSTABLE[:3] if start.arch.vision else ADJUSTABLE))
    if make_config({"adapter.continue_adapter": given.get("adapter.continue_adapter", False)}).adapter.continue_adapter:
        if not (start.adapter and start.config):
            raise UserError(f"continue_adapter needs a LoRA run as init_from, and {name} is none")
        shape = ("lora_rank", "lora_alpha", "target_modules", "pissa")
        inherited |= {f"adapter.{key}": getattr(start.config.adapter, key) for key in shape}
    inherited = {key: value for key, value in inherited.items() if not (key in given and key.startswith(adjustable))}
    given = {key: value for key, value in given.items() if key not in inherited}
    config = make_config(inherited | given, origins)
    if asked := {key: value for key, value in overrides.items() if key in inherited}:
        for key, value in flatten(make_config(inherited | given | asked)).items():
            if key in asked and value != inherited[key]:
                raise UserError(f"{key}={show(value)} cannot apply, as {name} has {show(inherited[key])}; drop it")
    say(f"starting from {start.checkpoint or name}, which brings its own shape and tokenizer")
    return Run(folder, config, record, start=start)


def recipe_edits(record: dict[str, Any], path: Path, folder: Path, root: str) -> tuple[Settings, set[str]]:
    """What was set and what was removed in the recipe since the last launch, which `record` is brought up to."""
    old = record["recipe_values"]
    new = read_recipe(path) if path.exists() else old
    edits = {key: value for key, value in new.items() if key not in old or old[key] != value}
    same_file = str(path) == record["recipe"]
    if (
        same_file
        and "training.out_dir" in edits
        and run_folder(edits["training.out_dir"], root).resolve() != folder.resolve()
    ):
        say(f"note: {path} now describes another run, so its edits do not apply to this one")
        return {}, set()
    record |= {"recipe": str(path), "recipe_values": new}
    return edits, old.keys() - new.keys() - set(record["overridden"]) if same_file else set()


def resumed_run(folder: Path, recipe_path: Path | None, overrides: Settings, place: TrainerConfig) -> Run:
    record, own = read_record(folder), (folder / "config.yaml").resolve()
    stored = {key: value for key, value in record["settings"].items() if key not in THIS_LAUNCH_ONLY}
    path = recipe_path.resolve() if recipe_path and recipe_path.resolve() != own else Path(record["recipe"])
    edits, removed = recipe_edits(record, path, folder, place.outputs.pretrained_models)
    record["overridden"] = sorted({*record["overridden"], *overrides})
    by_hand = read_recipe(own) if own.exists() else {}
    as_written = parse_yaml(yaml.safe_dump(record["settings"]), "")
    layers = [{key: value for key, value in stored.items() if key not in removed}]
    for layer in ({key: value for key, value in by_hand.items() if value != as_written.get(key)}, edits, overrides):
        # The dial was applied at the first launch.
        layers.append({k: v for k, v in layer.items() if k != "model.depth" or str(v) != str(stored.get(k))})
    where = {"training.out_dir": place.training.out_dir, "outputs.pretrained_models": place.outputs.pretrained_models}
    where["training.init_from"] = stored["training.init_from"]
    config = make_config(merge(*layers, where), {key: f"{path}: " for key in edits})
    before = flatten(make_config(stored | where))
    changes = {
        key: value for key, value in flatten(config).items() if value != before[key] and key not in THIS_LAUNCH_ONLY
    }
    for key, value in changes.items():
        if FIXED.fullmatch(key) or (key == "grpo.reward_fn" and (folder / "reward_model").exists()):
            raise UserError(
                f"{key} cannot change from {show(before[key])} to {show(value)} in a resume; start a new run"
            )
    settings.check_effect(config, {}, {key: overrides[key] for key in overrides if key in changes})
    for key, value in changes.items():
        say(f"{key}: {show(before[key])} -> {show(value)}")
    find_moved_files(config, Path(record["cwd"]))
    if not saved_steps(folder):
        say(f"{folder} has no checkpoint yet, so it starts from the beginning")
        run = fresh_run(folder, merge(*layers, where), {}, {})
        run.record |= {key: record[key] for key in ("id", "recipe", "recipe_values", "overridden", "cwd")}
        find_moved_files(run.config, Path(record["cwd"]))
        return run
    return Run(
        folder, config, record, resumed=True, start=open_source(str(folder / "base")) if record["partial"] else None
    )


def find_moved_files(config: TrainerConfig, first_cwd: Path) -> None:
    """A relative path that leads nowhere from here is taken from where the run was first launched."""

    def found(name: str) -> str:
        head = re.split(r"[*?\[:]", name)[0]
        head = head if head == name or name[len(head)] == ":" else os.path.dirname(head)
        return str(first_cwd / name) if not Path(head).exists() and (first_cwd / head).exists() else name

    data, judged = config.data, config.evaluation
    mixed = [files for source in data.sources.values() for files in (source.train, source.val, source.dev)]
    for files in (data.train, data.val, data.dev, *mixed, judged.tasks, judged.prompts):
        files[:] = map(found, files)
    config.grpo.reward_fn = found(config.grpo.reward_fn)
