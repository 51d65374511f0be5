"""A new run that goes on from another's checkpoint, with its optimiser, its settings and its place in the data.

The parent is only read. Once the fork has saved a step it needs the parent no more.
"""

import re
from pathlib import Path

from checkpoint import State, run_folder
from data.listing import expand, moved_files
from engine.study import lineage
from resume import THIS_LAUNCH_ONLY, but_for, find_checkpoint, is_run, read_record, with_changes
from settings import Launch, Settings, make_config, only
from trainer_config import TrainerConfig
from utils import UserError, say

NOT_INHERITED = (*THIS_LAUNCH_ONLY, "training.wandb_run_name", "training.keep_steps")


def fork(folder: Path, record: dict, recipe: Settings, arguments: Settings, named: bool) -> Launch:
    """The recipe counts only if the command names it, or it asks for the fork itself."""
    place = only(recipe | arguments, "out_dir|pretrained_models|fork")
    again = "{folder}@{step}".format(**record["parent"]) if "parent" in record else None  # it was killed unsaved
    at = re.fullmatch(r"(.+)@(\d+|best|last)", again or place.fork)
    run, which = at.groups() if at else (place.fork, "last")
    parent = run_folder(run, place.pretrained_models)
    if not is_run(parent):
        raise UserError(f"there is no run in {parent}; write fork=RUN@STEP, with a step, best or last")
    if folder.resolve().is_relative_to(parent.resolve()):
        raise UserError(f"a fork leaves {parent} as it is, so it needs an out_dir of its own; add out_dir=NEW")
    checkpoint = find_checkpoint(parent, which, "")
    theirs, step = read_record(parent), checkpoint.state.step

    stored = but_for(theirs["settings"], NOT_INHERITED) | {
        "training.out_dir": place.out_dir,
        "outputs.pretrained_models": place.pretrained_models,
        "training.fork": place.fork,
    }
    stored |= moved_files(make_config(stored), Path(theirs["cwd"]))
    if not named and "training.fork" in arguments:
        recipe = {}
    if only(recipe | arguments, "init_from").init_from not in ("scratch", stored["training.init_from"]):
        raise UserError("fork and init_from both say where to start; keep one")
    # Of the parent's own recipe only the edits apply, so that the arguments it was launched with still hold.
    launched = theirs["recipe_values"]
    if not again and (record["recipe"] == theirs["recipe"] or recipe == launched):
        recipe = {key: value for key, value in recipe.items() if launched.get(key) != value}
    _, config = with_changes(stored, recipe, arguments, parent, "a fork", "training.block_size")
    before = make_config(stored)
    if config.data == before.data and config.block_size == before.block_size:
        record |= {"data": theirs["data"], "files": theirs.get("files")}  # so that a change to the files is refused
    carry_over(checkpoint.state, before, config)

    known = theirs["architecture"]["block_size"]
    if config.block_size > known and config.positions == "learned":
        raise UserError(f"{parent} knows {known} positions; set block_size={known} or less")
    record |= {
        "architecture": theirs["architecture"] | {"block_size": max(known, config.block_size)},
        "parent": {"folder": str(parent.resolve()), "id": theirs["id"], "step": step, "lineage": lineage(theirs, step)},
        "code": theirs.get("code", {}),
        "partial": theirs["partial"],
    }
    return Launch(folder, config, record, parent, parent=checkpoint, given=recipe | arguments)


def training_files(config: TrainerConfig) -> set[Path | str]:
    """However they are named. A name that is no local file, or none any more, stands for itself."""
    files: set[Path | str] = set()
    for source in [dict(config.data), *config.sources.values()]:
        names = source.get(config.train_or_dev) or []
        for name in [names] if isinstance(names, str) else names:
            found = [file for top in expand(name) for file in [top, *top.rglob("*")]]
            files |= {file.resolve() for file in found if file.is_file()} or {name}
    return files


def carry_over(state: State, before: TrainerConfig, after: TrainerConfig) -> None:
    """Move the parent's place in its data to the fork's."""
    old, new = before.block_size, after.block_size
    if old != new and after.objective == "pretrain":  # whose rows are of block_size tokens, as examples are not
        state.rows, state.earlier_rows = -(-state.rows * old // new), state.earlier_rows * old // new
        if after.shuffle:
            say("note: rows of another length come in another order, so some of the parent's text may come again")
    files = training_files(after)
    if files and files.isdisjoint(training_files(before)):
        say("the data is new, so the fork reads it from its start")
        state.earlier_rows += state.rows
        state.rows, state.recent_losses, state.spikes = 0, [], []
    state.stalls, state.kept = 0, []
