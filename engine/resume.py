"""The settings of a resumed run: those it stored, under the edits and the arguments given since."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from engine.folders import known_settings, run_folder
from engine.settings import Settings, flatten, merge, read_recipe, show
from trainer_config import TrainerConfig
from utils import UserError, parse_yaml, say

THIS_LAUNCH_ONLY = ("training.eval_only", "training.dry_run", "training.overwrite", "data.show_example")
# What the saved weights, optimiser state and tokenizer depend on.
FIXED = re.compile(
    r"model\.(?!aux_loss_coef).*|adapter\.(?!lora_dropout).*|distill\.teacher|grpo\.group_size"
    r"|training\.(bias|layer_sharing|block_size|objective|optimizer)"
    r"|data\.(tokenizer|bpe_vocab_size|add_tokens|chat_template)"
)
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
    return {key: value for key, value in known_settings(record).items() if key not in THIS_LAUNCH_ONLY}


def read_recipe_again(record: dict[str, Any], folder: Path, named: Path | None, root: str) -> tuple[str, Settings]:
    """The path and the values of the run's recipe, or of the one `named` in its place."""
    is_another = named and named.resolve() != (folder / "config.yaml").resolve()
    path = named.resolve() if named and is_another else Path(record["recipe"])
    old = record["recipe_values"]
    new = read_recipe(path) if path.exists() else old
    out_dir = new.get("training.out_dir")
    moved_on = out_dir and out_dir != old.get("training.out_dir") and str(path) == record["recipe"]
    if moved_on and run_folder(str(out_dir), root).resolve() != folder.resolve():
        say(f"note: {path} now describes another run, so its edits do not apply to this one")
        return record["recipe"], old
    return str(path), new


def edited_settings(
    record: dict[str, Any], stored: Settings, folder: Path, path: str, recipe: Settings, overrides: Settings
) -> tuple[Settings, dict[str, str]]:
    """Stored settings, under edits to the run's config.yaml, edits to the recipe, and `overrides`.

    Also returns, for error messages, the file that each edit to the recipe came from.
    """
    old = record["recipe_values"]
    edits = {key: value for key, value in recipe.items() if key not in old or old[key] != value}
    removed = old.keys() - recipe.keys() - set(record["overridden"]) if path == record["recipe"] else set()
    own = (
        read_recipe(folder / "config.yaml", also_known=record["settings"]) if (folder / "config.yaml").exists() else {}
    )
    as_written = parse_yaml(yaml.safe_dump(record["settings"]), "")
    by_hand = {key: value for key, value in own.items() if value != as_written.get(key)}
    layers = [{key: value for key, value in stored.items() if key not in removed}]
    for layer in (by_hand, edits, overrides):
        if str(layer.get("model.depth")) == str(stored.get("model.depth")):  # the first launch applied this dial
            layer = {key: value for key, value in layer.items() if key != "model.depth"}
        layers.append(layer)
    return merge(*layers), {key: f"{path}: " for key in edits}


def allowed_changes(before: TrainerConfig, after: TrainerConfig, folder: Path) -> dict[str, str]:
    """By key, each change in words. One that the saved run cannot follow is refused."""
    old, changes = flatten(before), {}
    for key, value in flatten(after).items():
        if value == old[key] or key in THIS_LAUNCH_ONLY:
            continue
        if FIXED.fullmatch(key) or (key == "grpo.reward_fn" and (folder / "reward_model").exists()):
            raise UserError(f"{key} cannot change from {show(old[key])} to {show(value)} in a resume; start a new run")
        changes[key] = f"{show(old[key])} -> {show(value)}"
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

    settings = flatten(config)
    return {key: found(settings[key]) for key in PATH_KEYS if found(settings[key]) != settings[key]}
