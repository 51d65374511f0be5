"""Opening a stored run: its record, a sound checkpoint, and the settings with which it goes on.

A resume starts from the run's stored settings. If the recipe names this run, what was edited in it since the last
launch applies. Arguments go on top. Each change is printed, and one to what the weights depend on is refused.
"""

import json
import os
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from checkpoint import (
    CHECKPOINT_FORMAT,
    RUN_FORMAT,
    State,
    fingerprint,
    manifest_crc,
    run_folder,
    save_tensors,
    saved_steps,
    stored_tensors,
)
from errors import name_list
from optim import Strategy, map_leaves
from settings import (
    DEFAULTS,
    Launch,
    Settings,
    changed,
    checked,
    dialled,
    first_launch,
    make_config,
    merge,
    only,
    read_recipe,
)
from trainer_config import AUTO, Architecture, ModelConfig, TrainerConfig, check
from utils import HOME, UserError, parse_yaml, read_json, replacing, require, say, warn

Weights = dict[str, Callable[[], Tensor]]  # by name, a function that reads each
PLACE = ("training.init_from", "training.out_dir", "outputs.pretrained_models")
THIS_LAUNCH_ONLY = (
    "training.eval_only", "training.dry_run", "training.overwrite", "training.accept_new_data", "data.show_example",
)  # fmt: skip
# What a run chose for itself stays: `auto` leaves these as they are, and so does a trained model's recipe without them.
CHOSEN = {f"training.{key}" for key in (*AUTO, "dropout", "muon_lr")}
# What the saved weights, optimiser state and tokenizer depend on.
FIXED = re.compile(
    r"model\.(?!aux_loss_coef).*|adapter\.(?!lora_dropout).*|distill\.teacher|grpo\.group_size"
    r"|training\.(bias|layer_sharing|block_size|objective|optimizer|fork)"
    r"|data\.(tokenizer|bpe_vocab_size|add_tokens|chat_template|template_args)"
)
FROM_THE_CONFIG = ("params", "lr", "lr_scale", "weight_decay", "betas", "momentum")  # of an optimiser's groups


# ---- the record


def load_record(run: Path) -> dict | None:
    """The folder's run.json as it stands, if trainlet wrote it. Other tools use that name too."""
    try:
        record = read_json(run / "run.json")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        if saved_steps(run):
            raise UserError(f"{run / 'run.json'} is damaged; restore it from a backup") from None
        return None
    return record if isinstance(record, dict) and record.keys() >= {"format", "architecture", "recipe_values"} else None


def is_run(folder: Path) -> bool:
    return load_record(folder) is not None


def no_run(folder: Path, root: str) -> UserError:
    others = sorted(path.parent.name for path in Path(root).glob("*/run.json"))
    fix = f"set out_dir to one of {', '.join(others)}" if others else "set out_dir, or train first"
    return UserError(f"there is no run in {folder}; {fix}; a ckpt.pt or a Hub model goes in init_from")


def as_stored(values: dict) -> dict:
    """A stored model's switches, complete. One that was added since is off, whatever its preset says today."""
    return {name: field.default for name, field in ModelConfig.model_fields.items()} | values


def read_record(run: Path) -> dict:
    record = load_record(run)
    if record is None:
        raise no_run(run, str(run.parent))
    if record["format"] > RUN_FORMAT:
        raise UserError(f"{run} has format {record['format']}, from a newer trainlet; upgrade trainlet")
    if record["format"] < RUN_FORMAT:
        record = require("engine.migrate:upgrade_record")(record, run)
    architecture = as_stored(record["architecture"])
    for name in architecture.keys() - Architecture.model_fields.keys():
        if value := architecture.pop(name):  # a switch that was off may go
            raise UserError(f"{run} was trained with {name}={value}, a key that trainer_config.py lacks; put it back")
    switches = {f"model.{name}": value for name, value in as_stored({}).items()}
    return record | {"architecture": architecture, "settings": switches | among(record["settings"], DEFAULTS)}


def note_other_code(run: Path, record: dict, pattern: str = ".*") -> None:
    """Name the source files, of those that match, that have changed since the run's last launch."""
    marks = record.get("code") or {}
    here = [name for name in marks if re.fullmatch(pattern, name) and (HOME / name).exists()]
    if other := [name for name in here if zlib.crc32((HOME / name).read_bytes()) != marks[name]]:
        listed = shorten(", ".join(sorted(other)), 100)
        say(f"note: the code has changed since the last launch of {run}: {listed}", sys.stderr)


# ---- checkpoints


def read_tensors(files: Iterable[Path]) -> Weights:
    """Each tensor is read when it is asked for, and joined if ranks split it.

    The files stay open, so they can still be read when a run that trains on has removed them.
    """
    parts = defaultdict(list)
    for file in files:
        try:
            opened = safe_open(file, "pt", backend="pread")  # a map would keep all that was read in our memory
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from None
        for key in opened.keys():  # noqa: SIM118 (it is no dict)
            name, _, first_row = key.partition("@")
            parts[name].append((int(first_row or 0), file, partial(opened.get_tensor, key)))

    def joined(name: str) -> Tensor:
        try:
            pieces = [read() for *_, read in sorted(parts[name])]
        except SafetensorError as error:  # NFS does not keep an open file for another machine
            raise UserError(f"{file.parent} went away while it was read ({error}); run this again") from None
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return {name: partial(joined, name) for name in parts}


def write_tensors(weights: Weights, file: Path) -> None:
    save_tensors({name: read().contiguous() for name, read in weights.items()}, file)


def plain_name(name: str) -> str:
    """A weight's name without the level that peft wraps around an adapted layer."""
    return name.replace(".base_layer.", ".")


def is_adapter(name: str) -> bool:
    return ".lora_" in name or ".pissa_" in name


def differences(model: nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """The names that only the model has, and those that only `weights` has. An adapter is added later."""
    new = [name for name in stored_tensors(model) if name not in weights]
    known = {*model.state_dict(), *dict(model.named_buffers())}
    return new, [name for name in weights if name not in known and not is_adapter(name)]


def require_same_names(model: nn.Module, weights: Weights, where: object) -> None:
    sides = zip(("model.py", "the stored model"), differences(model, weights), strict=True)
    if problems := [f"only {side} has {name_list(names)}" for side, names in sides if names]:
        raise UserError(
            f"{where} does not fit model.py: {', and '.join(problems)}; "
            f"undo the edit, or start a new run from the weights that fit, with init_from={where}"
        )


def fitted(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    if value.numel() == shape.numel() == 1:  # FSDP gives a scalar one dimension
        return value.reshape(shape)
    if value.shape != shape:
        raise UserError(
            f"the stored {name} is {list(value.shape)}, but model.py and the config make it {list(shape)}; "
            "undo the change, or give the weight a new name to start it afresh with init_from=RUN"
        )
    return value


class Checkpoint:
    """A saved step, with its weights' files open."""

    def __init__(self, folder: Path, manifest: dict) -> None:
        self.folder, self.run = folder, folder.parent.parent
        self.manifest = manifest
        self.saved = read_tensors(self.files("model"))
        if manifest["format"] < CHECKPOINT_FORMAT:
            self.manifest = require("engine.migrate:upgrade_manifest")(self)
        self.state = State(**self.manifest["state"])

    def files(self, kind: str) -> list[Path]:
        return [self.folder / name for name in self.manifest["files"] if name.startswith(kind)]

    def weights(self, base: Weights) -> Weights:
        """All of the model: what is saved here, and the frozen weights of the `base` that the run began from."""
        return among(base, self.manifest["frozen"]) | {plain_name(name): read for name, read in self.saved.items()}

    def load_weights(self, model: nn.Module) -> None:
        require_same_names(model, self.saved, self.run)
        for name, tensor in stored_tensors(model).items():
            tensor.data.copy_(fitted(name, self.saved[name](), tensor.shape))

    def load_optimizer(self, strategy: Strategy) -> None:
        """The config decides the rates and the like. All else is as the optimiser's `state_dict()` gave it."""
        tensors, names = read_tensors(self.files("optim")), strategy.local_names()
        stored_as = self.manifest.get("tensor_names", {})
        placed = getattr(strategy, "placed", lambda value, weight: value)

        def read(weight: Any, path: str, value: Any) -> Any:
            name = stored_as.get(path, path)
            if name not in tensors:
                return value
            tensor = tensors[name]()
            if weight is not None and weight.numel() == tensor.numel() == 1 and not path.endswith("/step"):
                tensor = tensor.reshape(weight.shape)
            return placed(tensor, weight)

        saved, weights = dict(self.manifest["optimizer"]), dict(strategy.model.named_parameters())
        numbers, state = {name: number for number, name in names.items()}, {}
        for name, values in saved.pop("state").items():
            if name in numbers or name not in weights:  # not another rank's
                state[numbers.get(name, name)] = map_leaves(partial(read, weights.get(name)), values, f"/state/{name}")
        saved = map_leaves(partial(read, None), saved)
        groups = strategy.local_optimizer.state_dict()["param_groups"]
        for old in saved["param_groups"]:
            for group in groups:
                if group.get("name") == old.get("name"):
                    group |= but_for(old, FROM_THE_CONFIG)
        strategy.local_optimizer.load_state_dict(saved | {"state": state, "param_groups": groups})
        for outer, inner in zip(strategy.optimizer.param_groups, strategy.local_optimizer.param_groups, strict=True):
            outer |= but_for(inner, ["params"])  # ZeRO-1 reads these


def with_number_keys(mapping: dict) -> dict:
    """JSON has made text of them."""
    return {int(key) if key.isdecimal() else key: value for key, value in mapping.items()}


def open_checkpoint(folder: Path, kinds: Any) -> Checkpoint | None:
    """The checkpoint, if its manifest and its files whose names start with `kinds` are as they were written."""
    name = "manifest.json"
    try:
        manifest = json.loads((folder / name).read_bytes(), object_hook=with_number_keys)
        check(manifest["crc"] == manifest_crc(manifest), name)
        for name, mark in manifest["files"].items():
            check(not name.startswith(kinds) or fingerprint(folder / name) == mark, name)
    except (FileNotFoundError, ValueError, KeyError):
        if folder.exists():
            warn(f"{folder / name} is damaged or missing; trying the checkpoint before it")
        return None
    if manifest["format"] > CHECKPOINT_FORMAT:
        raise UserError(f"{folder} has format {manifest['format']}, from a newer trainlet; upgrade trainlet")
    try:
        return Checkpoint(folder, manifest)
    except (OSError, UserError):
        if folder.exists():
            raise
        return None


def find_checkpoint(run: Path, which: str = "last", kinds: Any = "model") -> Checkpoint:
    """The newest sound checkpoint (`last`), the one with the lowest validation loss (`best`), or a given step's."""
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"{run} has no checkpoint yet; wait for its first, or go on with init_from=resume")
    if which not in ("last", "best"):
        if int(which) not in steps:
            raise UserError(f"{run} has no checkpoint of step {which}; it has {', '.join(map(str, steps))}")
        steps = {int(which): steps[int(which)]}
    for folder in reversed(steps.values()):
        found = open_checkpoint(folder, kinds)
        if found and which == "best" and found.state.best_step != found.state.step and found.state.best_step in steps:
            folder = steps[found.state.best_step]
            found = open_checkpoint(folder, kinds) or found
        if not folder.exists():  # a run that trains on has removed it
            return find_checkpoint(run, which, kinds)
        if found:
            return found
    raise UserError(f"{run} has no sound checkpoint; restore one, or start again: init_from=scratch overwrite=true")


def save_weights(checkpoint: Path, run: Path) -> None:
    with replacing(run / "best.safetensors") as temporary:
        write_tensors(read_tensors(checkpoint.glob("model-*")), temporary)


# ---- the settings


def resume(folder: Path, new_record: dict, place: TrainerConfig, arguments: Settings, named: bool) -> Launch:
    """For init_from=resume or auto. `new_record` is what a new run would have, and names the recipe."""
    path = Path(new_record["recipe"])
    require("reuse:finish_save")(folder)
    if place.init_from == "auto" and not (is_run(folder) and saved_steps(folder)):  # it starts as the recipe says
        recipe = read_recipe(path)
        first = only(recipe, "init_from").init_from
        arguments["training.init_from"] = "scratch" if first in ("auto", "resume") else first
        return first_launch(folder, new_record, recipe, arguments, named)
    if named or "training.out_dir" not in arguments:
        read_recipe(path)  # it has to say where the run is
    if not is_run(folder):
        raise no_run(folder, place.pretrained_models)
    record = read_record(folder)
    where = {"training.out_dir": place.out_dir, "outputs.pretrained_models": place.pretrained_models}
    stored = but_for(record["settings"], THIS_LAUNCH_ONLY) | where
    edits = merge(
        edits_in_folder(folder), recipe_edits(record, path if named else own_recipe(record, path), folder, arguments)
    )
    settings, config = with_changes(stored, edits, arguments, folder, "a resume")
    if record["cwd"] != os.getcwd():
        settings |= require("data.listing:moved_files")(config, Path(record["cwd"]))
        config = checked(settings, {}, {})
    if saved_steps(folder):
        return Launch(folder, config, record, folder)
    say(f"{folder} has no checkpoint yet, so it starts from the beginning")
    return first_launch(folder, among(record, [*new_record, "recipe_values", "parent"]), settings, {}, True)


def among(values: dict, keys: Iterable[str]) -> dict:
    return {key: values[key] for key in keys if key in values}


def but_for(settings: Settings, keys: Container[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def resolved(settings: Settings) -> Settings:
    """Every key, with a value of its type."""
    return DEFAULTS | changed(make_config(settings))


def edits_in_folder(folder: Path) -> Settings:
    """What has been changed by hand in the run's own config.yaml."""
    written = parse_yaml(yaml.safe_dump((load_record(folder) or {})["settings"]), "")
    own = read_recipe(folder / "config.yaml") if (folder / "config.yaml").exists() else {}
    return {key: value for key, value in own.items() if value != written.get(key)}


def own_recipe(record: dict, found: Path) -> Path:
    """The one that the run was launched with. In a copy of the project, that is the copy's."""
    own = Path(record["recipe"])
    if own == HOME.resolve() / "config.yaml":  # the user may have made one since
        return found
    return own.relative_to(record["cwd"]).resolve() if own.is_relative_to(record["cwd"]) else own


def recipe_edits(record: dict, path: Path, folder: Path, arguments: Settings) -> Settings:
    """What has changed in the recipe since the last launch, if it names this run. `record` then follows it."""
    if path.parent == folder.resolve() or not path.exists():
        return {}
    try:
        old, new = record["recipe_values"], read_recipe(path)
        place = only(new, "out_dir|pretrained_models")
    except UserError:
        say(f"note: {path} cannot be read as it stands; the run keeps its own settings")
        return {}
    is_own = path.name == Path(record["recipe"]).name
    edits = {key: value for key, value in new.items() if key not in old or old[key] != value}
    removed = old.keys() - new.keys() if is_own else set()
    if record["settings"]["training.init_from"] != "scratch":
        removed -= CHOSEN
    names_it = run_folder(place.out_dir, place.pretrained_models).resolve() == folder.resolve()
    if not names_it and (is_own or "training.out_dir" in new):
        if left := sorted({*edits, *removed} - {*PLACE, *arguments}):
            say(
                f"note: {path} has changed in {', '.join(left)}, but names another run; this one keeps its own settings"
            )
        return {}
    record |= {"recipe": record["recipe"] if is_own else str(path), "recipe_values": new}
    if removed:  # each becomes what it would be in a new run: the dial's value, or a default
        rest = merge(but_for(record["settings"], removed), edits, arguments)
        edits |= but_for(merge(DEFAULTS, changed(checked(dialled(rest, {}), {}, {}))), rest)
    return edits


def with_changes(
    stored: Settings, edits: Settings, arguments: Settings, run: Path, what: str, may_change: str = ""
) -> tuple[Settings, TrainerConfig]:
    """The settings with these changes, and their config. One that the saved run cannot follow is refused."""
    left = {*PLACE, *(key for key in CHOSEN if (edits | arguments).get(key) == "auto")}
    settings = merge(stored, but_for(edits, left), but_for(arguments, left))
    old, new = resolved(stored), resolved(settings)
    changes = [key for key in new if new[key] != old[key] and key not in THIS_LAUNCH_ONLY]
    for key in changes:
        is_fixed = FIXED.fullmatch(key) or (key == "grpo.reward_fn" and (run / "reward_model").exists())
        picks_rule = key == "training.ngram_lr" and None in (old[key], new[key])  # of the table
        if (is_fixed or picks_rule) and key != may_change:
            fix = "undo that, or start a new run"
            raise UserError(f"{key} cannot change from {show(old[key])} to {show(new[key])} in {what}; {fix}")
    config = checked(settings, among(edits, changes), among(arguments, changes))
    for key in among(settings, changes):
        say(f"{key}: {show(old[key] if key in stored else None)} -> {show(new[key])}")
    return settings, config


def show(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
