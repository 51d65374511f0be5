"""The settings of a resumed run: those it stored, under the changes that this launch asks for."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from engine.dial import dial
from engine.folders import known_settings, run_folder
from engine.settings import FIELDS, RIVALS, Settings, flatten, make_config, merge, read_recipe, show, spelled
from trainer_config import OutputsConfig, TrainerConfig
from utils import UserError, parse_yaml, say

THIS_LAUNCH_ONLY = ("training.eval_only", "training.dry_run", "training.overwrite", "data.show_example")
# What the saved weights, optimiser state and tokenizer depend on.
FIXED = re.compile(
    r"model\.(?!aux_loss_coef).*|adapter\.(?!lora_dropout).*|distill\.teacher|grpo\.group_size"
    r"|training\.(bias|layer_sharing|block_size|objective|optimizer|fork)"
    r"|data\.(tokenizer|bpe_vocab_size|add_tokens|chat_template|template_args)"
)
PLACE = ("training.init_from", "training.out_dir", "outputs.pretrained_models")
SPLITS = ("train", "val", "dev")
PATH_KEYS = (
    "data.train",
    "data.val",
    "data.dev",
    "data.sources",
    "evaluation.tasks",
    "evaluation.prompts",
    "grpo.reward_fn",
)


def stored_settings(record: dict[str, Any]) -> Settings:
    stored = {key: value for key, value in known_settings(record).items() if key not in THIS_LAUNCH_ONLY}
    stored.setdefault("training.ngram_lr", None)  # or today's dial would set it
    if "training.eval_tokens" not in stored:  # the first release's: it goes on with the rows that it has always read
        rows = stored.pop("training.eval_iters") * stored["training.batch_size"]
        stored["training.eval_tokens"] = rows * stored["training.block_size"]
        stored["data.format"] = "legacy"
    return stored


def recipe_to_follow(
    record: dict[str, Any], stored: Settings, folder: Path, asked_by: Path | None, overrides: Settings
) -> tuple[str, Settings]:
    """The path and the values of the run's recipe: as they were, unless this launch asks for what has changed.

    A recipe is edited for the next experiment far more often than for an earlier one. So its edits apply only if it
    asks for this resume, and still describes this run. They never undo the arguments that the run was launched with.
    """
    own, old = Path(record["recipe"]), record["recipe_values"]
    if asked_by and asked_by.resolve() == (folder / "config.yaml").resolve():
        asked_by = None
    path = asked_by.resolve() if asked_by else own
    try:
        new = read_recipe(path) if path.exists() else old
    except UserError:
        if asked_by:
            raise
        say(f"note: {path} cannot be read as it stands; the run keeps its own settings")
        return str(own), old
    if not own.exists() and own.name == path.name:  # the project has moved
        own = path
    gone = old.keys() - new.keys() if path == own else set()
    edited = {key for key in new if key not in old or spelled(key, old[key]) != new[key]} | gone
    edited -= {*PLACE, *overrides}
    arguments = {key for given in record["overridden"] for key in rivals_of(given)}
    root = new.get("outputs.pretrained_models") or OutputsConfig().pretrained_models
    is_this_run = run_folder(new.get("training.out_dir") or "default", root).resolve() == folder.resolve()
    reshaped = any(FIXED.fullmatch(key) and differs(key, new, stored) for key in edited - arguments)
    is_for_any_run = path != own and "training.out_dir" not in new
    follows = asked_by and (is_this_run or is_for_any_run) and not reshaped
    if kept := sorted(key for key in edited if differs(key, new, stored) and (key in arguments or not follows)):
        listed = ", ".join(f"{key}={show(new[key])}" if key in new else f"no {key}" for key in kept)
        say(f"note: {path} now has {listed}; the run keeps its own settings, which key=value arguments change")
    return (str(path), new) if follows else (str(own), old)


def rivals_of(key: str) -> set[str]:
    """The keys that an argument has decided."""
    key = ".".join(key.split(".")[:2])
    if key == "model.depth":
        return {key, *dial(1, {})}
    return next((rivals for rivals in RIVALS if key in rivals), {key})


def differs(key: str, recipe: Settings, stored: Settings) -> bool:
    """Whether the recipe's value, which is still text, is another than the run's."""
    if key not in recipe:
        return key in stored and stored[key] != FIELDS[key].default
    try:
        return TypeAdapter(FIELDS[key].rebuild_annotation()).validate_python(recipe[key]) != stored.get(key)
    except ValidationError:
        return True


def edited_settings(
    record: dict[str, Any], stored: Settings, folder: Path, path: str, recipe: Settings, overrides: Settings
) -> tuple[Settings, dict[str, str]]:
    """Stored settings, under edits to the run's config.yaml, edits to the recipe, and `overrides`.

    Also returns, for error messages, the file that each edit to the recipe came from.
    """
    old = record["recipe_values"]
    arguments = {key for given in record["overridden"] for key in rivals_of(given)}
    edits = {key: value for key, value in recipe.items() if key not in old or old[key] != value}
    edits = {key: value for key, value in edits.items() if key not in arguments}
    removed = old.keys() - recipe.keys() - arguments if Path(path).name == Path(record["recipe"]).name else set()
    own = (
        read_recipe(folder / "config.yaml", also_known=record["settings"]) if (folder / "config.yaml").exists() else {}
    )
    as_written = parse_yaml(yaml.safe_dump(record["settings"]), "")
    by_hand = {key: value for key, value in own.items() if value != as_written.get(key)}
    kept = {key: value for key, value in stored.items() if key not in removed}
    return layered(kept, [by_hand, edits, overrides]), {key: f"{path}: " for key in edits}


def layered(stored: Settings, layers: list[Settings]) -> Settings:
    """The first launch has applied the run's own `depth`, so in a later layer that dials nothing."""
    dialled = ("model.depth", str(stored.get("model.depth")))
    return merge(stored, *({key: v for key, v in layer.items() if (key, str(v)) != dialled} for layer in layers))


def allowed_changes(stored: Settings, after: TrainerConfig, folder: Path, what: str = "a resume") -> dict[str, str]:
    """By key, each change in words. One that the saved run cannot follow is refused."""
    old, changes = flatten(make_config(stored)), {}
    for key, value in flatten(after).items():
        if value == old[key] or key in THIS_LAUNCH_ONLY:
            continue
        if FIXED.fullmatch(key) or (key == "grpo.reward_fn" and (folder / "reward_model").exists()):
            raise UserError(f"{key} cannot change from {show(old[key])} to {show(value)} in {what}; start a new run")
        if key == "training.ngram_lr" and None in (value, old[key]):
            raise UserError(f"{key} chooses the table's optimiser, so {what} cannot set or unset it; start a new run")
        changes[key] = f"{show(old[key] if key in stored else None)} -> {show(value)}"
    return changes


def moved_files(config: TrainerConfig, first_cwd: Path) -> Settings:
    """A relative path that leads nowhere from here is taken from where the run was first launched."""

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(found, value))
        if isinstance(value, dict):  # the sources of a mixture
            return {name: part | {split: found(part[split]) for split in SPLITS} for name, part in value.items()}
        head = re.split(r"[*?\[:]", value)[0]
        if head != value and value[len(head)] != ":":  # a glob
            head = os.path.dirname(head)
        return str(first_cwd / value) if not Path(head).exists() and (first_cwd / head).exists() else value

    settings = flatten(config) | {"grpo.reward_fn": config.grpo.reward_names}
    return {key: found(settings[key]) for key in PATH_KEYS if found(settings[key]) != settings[key]}
