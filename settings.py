"""From a recipe and `key=value` arguments to a checked config, and to what a launch starts from."""

import copy
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from checkpoint import RUN_FORMAT, run_folder
from trainer_config import HELP, PRESETS, SECTION_OF, SECTIONS, TrainerConfig, dialled_shape, dialled_training
from utils import HOME, UserError, load_config, parse_yaml, require

Settings = dict[str, Any]  # "section.key" -> value
FIELDS = {f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()}
DEFAULTS = {key: field.default for key, field in FIELDS.items()}
# Ways to say the same thing: setting one unsets the others.
EXCLUSIVE = [
    r"training\.(max_iters|epochs|max_tokens|tokens_per_param)",
    r"training\.warmup_(iters|ratio)",
    r"training\.eval_(iters|tokens)",
    r"data\.(train|sources)",
]
# A run that sets any of these is handed to objectives/, which can build on a trained model, adapt it and shard it.
FOR_OBJECTIVES = (
    r"(adapter|evaluation|dpo|reward|grpo|distill)\..*|training\.(objective|init_from|eval_train)"
    r"|model\.(n_expert|vision_encoder|rope_scaling)|parallel\.(strategy|activation_checkpointing)"
    r"|data\.(sources|mask_.*|chat_template|template_args|pack|critical_.*|show_example)"
)


class Launch(NamedTuple):
    """What a command line comes to."""

    folder: Path
    config: TrainerConfig
    record: dict  # what run.json carries from launch to launch
    origin: Path | None = None  # the run that it goes on from: its own, or a fork's parent
    start: Any = None  # the trained model that `init_from` names
    parent: Any = None  # a fork's checkpoint
    given: Settings = {}  # to a new run, by its recipe and arguments

    @property
    def resumed(self) -> bool:
        return self.origin == self.folder


def read_launch(argv: list[str]) -> Launch:
    """Nothing is written yet."""
    named, arguments = read_arguments(argv)
    path, recipe = find_recipe(*named), {}
    with suppress(UserError):  # halfway through an edit, it must not bar the way to another run
        recipe = read_recipe(path)
    place = only(recipe | arguments, "out_dir|pretrained_models|init_from")
    folder = run_folder(place.out_dir, place.pretrained_models)
    record = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd(), "recipe": str(path.resolve())}
    if place.init_from in ("resume", "auto"):
        return require("resume:resume")(folder, record, place, arguments, bool(named))
    return first_launch(folder, record, read_recipe(path), arguments, bool(named))


def first_launch(folder: Path, record: dict, recipe: Settings, arguments: Settings, named: bool) -> Launch:
    """`named` says whether the command line names the recipe."""
    record.setdefault("recipe_values", recipe)
    start = only(recipe | arguments, "fork|init_from")
    if start.fork:
        return require("engine.fork:fork")(folder, record, recipe, arguments, named)
    if start.init_from != "scratch":
        return require("engine.inherit:from_trained")(folder, record, recipe, arguments)
    return Launch(folder, checked(dialled(recipe, arguments), recipe, arguments), record, given=recipe | arguments)


def checked(settings: Settings, recipe: Settings, arguments: Settings) -> TrainerConfig:
    """The config of these settings. Of those in the recipe and the arguments, each must take effect."""
    config = make_config(settings)
    given = [key for key in recipe | arguments if key in changed(config)]
    if config.min_lr or config.initial_lr:
        require("errors:check_rates")(config.training)
    if needs_objectives(config):
        require("objectives:configure")(config, recipe, arguments)
    if config.arch not in PRESETS or any(re.match("needs |for ", HELP.get(key.split(".")[1], "")) for key in given):
        require("errors:check_effect")(config, given, arguments)
    return config


def changed(config: TrainerConfig) -> Settings:
    """What differs from the defaults."""
    sections = config.model_dump(exclude_defaults=True)
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def needs_objectives(config: TrainerConfig) -> bool:
    return config.dtype == "pure_bfloat16" or any(re.fullmatch(FOR_OBJECTIVES, key) for key in changed(config))


# ---- reading settings


def full_key(name: str) -> str:
    """A bare key gets its section. One that no section has is refused later, with all else that is wrong."""
    first, dot, _ = name.partition(".")
    return name if dot and first in SECTIONS else f"{SECTION_OF.get(first, 'training')}.{name}"


def split_arguments(argv: list[str], spell: Any = str) -> tuple[list[str], dict[str, str]]:
    """The arguments that are not `key=value`, and those that are."""
    pairs = [argument.removeprefix("--").split("=", 1) for argument in argv if "=" in argument]
    return [argument for argument in argv if "=" not in argument], {spell(name): text for name, text in pairs}


def typed(name: str, text: str, field: Any) -> Any:
    """An argument stays text unless its key can hold null, a list or a mapping."""
    kind = str(field and field.annotation)
    is_nested = re.search("list|dict|RopeScaling", kind)
    if text == "null" and field and (is_nested or "None" in kind):
        return None if "None" in kind else field.default
    return parse_yaml(text, name) if is_nested and re.fullmatch(r"\[.*\]|\{.*\}", text) else text


def read_arguments(argv: list[str]) -> tuple[list[str], Settings]:
    named, pairs = split_arguments(argv, full_key)
    return without_secrets([named, {key: typed(key, text, FIELDS.get(key)) for key, text in pairs.items()}])


def find_recipe(name: str = "config.yaml", *others: str) -> Path:
    """A recipe here, or else the one of that name that ships with trainlet."""
    path = Path(name) if Path(name).exists() else HOME / name
    if others or not (path.is_file() and path.suffix in (".yaml", ".yml", ".py")):
        raise require("errors:no_recipe")(name, others)
    return path


def read_recipe(path: Path) -> Settings:
    if path.suffix == ".py":
        return require("engine.nanogpt_config:read_nanogpt_config")(path)
    settings: Settings = {}
    for section, values in load_config(path).items():
        if section not in SECTIONS or not isinstance(values, dict | None):
            raise require("errors:bad_section")(section, path)
        settings |= {f"{section}.{name}": value for name, value in (values or {}).items()}
    return without_secrets(settings)


def without_secrets(value: Any) -> Any:
    return require("data.urls:hide_secrets")(value) if "://" in str(value) else value


# ---- combining them


def merge(*layers: Settings) -> Settings:
    """Later layers win."""
    merged: Settings = {}
    for given in layers:
        layer = {full_key(name): value for name, value in given.items()}
        set_keys = [key for key in layer if layer[key] not in (None, [], {})]
        for pattern in EXCLUSIVE:
            chosen = {found[0] for key in set_keys if (found := re.match(rf"{pattern}\b", key))}
            if len(chosen) > 1:
                raise UserError(f"{' and '.join(sorted(chosen))} say the same thing; keep one")
            for key in list(merged):
                if chosen and key not in chosen and re.fullmatch(pattern, key):
                    del merged[key]
        merged |= layer
    return merged


def dialled(recipe: Settings, arguments: Settings) -> Settings:
    """Both merged, with what `depth` sets. Keys beside `depth` win over it, and as an argument it beats the recipe."""
    below, above = (recipe, arguments) if "model.depth" in arguments else ({}, merge(recipe, arguments))
    if depth := only(above, "depth").depth:
        below = merge(below, dialled_shape(depth))
        sizes = only(below | above, r"model\..*|(block|batch)_size|gradient_accumulation_steps")
        rates = merge(dialled_training(sizes))
        below = merge(below, rates)
        above = {key: value for key, value in above.items() if value != "auto" or key not in rates}
    return merge(below, above)


def nest(settings: Settings) -> dict:
    nested: dict = {}
    for key, value in copy.deepcopy(settings).items():
        *parents, last = key.split(".")
        node = nested
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[last] = value
    return nested


def make_config(settings: Settings) -> TrainerConfig:
    return validate(TrainerConfig, nest(settings))


def only(settings: Settings, pattern: str) -> TrainerConfig:
    """The default config, but for these keys: for reading a few before the rest can be settled."""
    return make_config({key: value for key, value in settings.items() if re.fullmatch(rf"(\w+\.)?({pattern})", key)})


def validate(kind: Any, values: dict) -> Any:
    try:
        return kind(**values)
    except ValidationError as failure:
        raise require("errors:bad_keys")(failure, kind) from None
