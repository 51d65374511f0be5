"""A new run that goes on from another's checkpoint, with its optimiser, its settings and its place in the data.

The parent is only read. Once the fork has saved a step it needs the parent no more.
"""

import glob
import os
import re
import uuid
from pathlib import Path
from typing import Any

from engine import resume
from engine.checkpoint import Checkpoint, State, find_checkpoint
from engine.choices import Objectives
from engine.effects import check_effect
from engine.folders import RUN_FORMAT, is_run, read_record, run_folder
from engine.launch import checked_config
from engine.metrics import STEP_OF_LINE
from engine.overwriting import settle
from engine.settings import Settings, make_config, read_recipe, show
from engine.source import open_source
from engine.study import lineage
from storage.atomic import replacing
from storage.trained import TrainedModel
from trainer_config import TrainerConfig
from utils import UserError, say

NOT_INHERITED = ("training.fork", "training.wandb_run_name", "training.keep_steps")
Fork = tuple[TrainerConfig, dict[str, Any], TrainedModel | None, Checkpoint]  # as a Launch, and where it starts


def find_parent(name: str, root: str, folder: Path) -> Checkpoint:
    named = re.fullmatch(r"(.+)@(\d+|best|last)", name)
    run, which = named.groups() if named else (name, "last")
    parent = run_folder(run, root)
    settle(parent)
    if not is_run(parent):
        raise UserError(f"fork={name}, but there is no run in {parent}; write fork=RUN@STEP, with a step, best or last")
    if folder.resolve().is_relative_to(parent.resolve()):
        raise UserError(f"a fork leaves {parent} as it is, so it needs an out_dir of its own; add out_dir=NEW")
    return find_checkpoint(parent, which, ("model", "optim"))


def launch_fork(
    folder: Path, recipe: Path | None, overrides: Settings, place: TrainerConfig, objectives: Objectives, anew: bool
) -> Fork:
    """`recipe` is one that the command names. Unless `anew`, this resumes a fork that was killed before it saved."""
    values = read_recipe(recipe) if recipe else {}
    root = place.outputs.pretrained_models
    if anew:
        name = (values | overrides)["training.fork"]
        checkpoint = find_parent(name, root, folder)
    else:
        unsaved = read_record(folder)
        name = unsaved["settings"]["training.fork"]
        checkpoint = find_parent("{folder}@{step}".format(**unsaved["parent"]), root, folder)
    parent = checkpoint.folder.parent.parent
    theirs = read_record(parent)
    stored = resume.stored_settings(theirs)
    stored = {key: value for key, value in stored.items() if key not in NOT_INHERITED}
    where = {"training.out_dir": place.training.out_dir, "outputs.pretrained_models": root, "training.fork": name}
    where["training.init_from"] = stored["training.init_from"]
    if (values | overrides).get("training.init_from", "auto") not in (
        "auto",
        "resume",
        "scratch",
        where["training.init_from"],
    ):
        raise UserError("fork and init_from both say where to start; keep one")
    # Of the parent's own recipe only the edits apply, so that the arguments it was launched with still hold.
    own_recipe = recipe and (str(recipe.resolve()) == theirs["recipe"] or values == theirs["recipe_values"])
    edits = {key: value for key, value in values.items() if not own_recipe or theirs["recipe_values"].get(key) != value}
    layers = [edits, overrides] if anew else [resume.stored_settings(unsaved), overrides]
    given = resume.layered(stored, layers) | where
    origins = {key: f"{recipe}: " for key in edits.keys() - overrides.keys()}
    config = checked_config(given, objectives, origins)
    context = {"training.block_size": config.training.block_size}
    changes = resume.allowed_changes(stored | where | context, config, parent, "a fork")
    before = make_config(stored)
    if before.training.block_size != config.training.block_size:
        changes["training.block_size"] = f"{before.training.block_size} -> {show(config.training.block_size)}"
    changed_overrides = {key: value for key, value in overrides.items() if key in changes}
    check_effect(config, {}, changed_overrides, objectives[config.training.objective].idle_keys(config))
    for key, change in changes.items():
        say(f"{key}: {change}")
    config = checked_config(given | resume.moved_files(config, Path(theirs["cwd"])), objectives, origins)
    before = make_config(stored | resume.moved_files(before, Path(theirs["cwd"])))
    carry_over(checkpoint.state, before, config, objectives[config.training.objective].fixed_shapes(config))
    record: dict[str, Any] = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd()}
    record["parent"] = {"folder": str(parent.resolve()), "id": theirs["id"], "step": checkpoint.state.step}
    record["parent"]["lineage"] = lineage(theirs, checkpoint.state.step)
    record |= {"recipe": str(recipe.resolve()) if recipe else theirs["recipe"]}
    record |= {"recipe_values": values or theirs["recipe_values"]}
    record |= {"overridden": sorted({*theirs["overridden"], *overrides}), "code": theirs.get("code", {})}
    record["architecture"] = with_context(theirs["architecture"], config.training.block_size, parent)
    if not any(key.startswith("data.") or key == "training.block_size" for key in changes):
        record["data"] = theirs["data"]  # so that a change to the files themselves gets its warning
    start = open_source(str(parent / "base")) if theirs["partial"] else None
    return config, record, start, checkpoint


def with_context(architecture: dict[str, Any], block_size: int, parent: Path) -> dict[str, Any]:
    known = architecture["block_size"]
    if block_size > known and architecture["positions"] == "learned":
        raise UserError(f"{parent} knows {known} positions; set block_size={known} or less")
    return architecture | {"block_size": max(known, block_size)}


def training_files(config: TrainerConfig) -> set[Path | str]:
    """However they are named. A name that is no local file, or none any more, stands for itself."""
    files: set[Path | str] = set()
    for source in [config.data, *config.data.sources.values()]:
        for name in getattr(source, config.training.train_or_dev):
            path = Path(name).expanduser()
            found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
            files |= {file.resolve() for top in found for file in [top, *top.glob("**/*")] if file.is_file()} or {name}
    return files


def carry_over(state: State, before: TrainerConfig, after: TrainerConfig, full_rows: bool) -> None:
    """Move the parent's place in its data to the fork's. `full_rows` are of block_size tokens, as examples are not."""
    old, new = before.training.block_size, after.training.block_size
    if old != new and full_rows:
        state.rows, state.earlier_rows = -(-state.rows * old // new), state.earlier_rows * old // new
        if after.data.shuffle:
            say("note: rows of another length come in another order, so some of the parent's text may come again")
    if training_files(after) and not training_files(before) & training_files(after):
        say("the data is new, so the fork reads it from its start")
        state.rows, state.earlier_rows = 0, state.earlier_rows + state.rows
        state.recent_losses, state.spikes = [], []
    state.stalls = 0


def copy_metrics(parent: Checkpoint, folder: Path) -> None:
    """The parent's, up to the fork, so that its curves are whole."""
    theirs = parent.folder.parent.parent / "metrics.jsonl"
    if theirs.exists():
        with replacing(folder / "metrics.jsonl") as scratch, scratch.open("wb") as out, theirs.open("rb") as lines:
            for line in lines:
                found = STEP_OF_LINE.match(line)
                if found and int(found[1]) <= parent.state.step:
                    out.write(line)
