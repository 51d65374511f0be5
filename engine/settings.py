"""From a YAML file and `key=value` arguments to a checked config, with errors that name the key."""

import difflib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from engine.dial import dial, dialled_shape
from trainer_config import SECTIONS, RopeScaling, Section, SourceConfig, TrainerConfig
from utils import HOME, UserError, load_config, parse_yaml, say

Settings = dict[str, Any]  # "section.key" -> value
Options = TypeVar("Options", bound=Section)

FIELDS = {f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()}
# Ways to say the same thing: setting one unsets those that an earlier layer set.
RIVALS = [
    {"training.max_iters", "training.epochs", "training.max_tokens", "training.tokens_per_param"},
    {"training.warmup_iters", "training.warmup_ratio"},
    {"training.eval_iters", "training.eval_tokens"},
    {"data.train", "data.sources"},
]


def did_you_mean(name: str, known: list[str]) -> str:
    known_as = {"lr": "learning_rate", "computeType": "dtype", "ddpTimeout": "timeout", "max_steps": "max_iters"}
    known_as |= {"num_sequences": "batch_size", "booster": "compile", "dataset": "train"}
    name = known_as.get(name.rpartition(".")[2], name)
    bare = {key.rpartition(".")[2]: key for key in reversed(known)}
    close = difflib.get_close_matches(name.rpartition(".")[2], bare, n=1)
    return f"did you mean {bare[close[0]]}?" if close else "--help lists the keys"


def full_key(name: str) -> str:
    """A bare key is training's if that has it, else the one section's that does."""
    for key in FIELDS:
        if name in (key, key.partition(".")[2]):
            return key
    name = {"sources": "data.", "template_args": "data.", "rope_scaling": "model."}.get(
        name.partition(".")[0], ""
    ) + name
    if re.fullmatch(r"data\.sources\.[^.]+\.\w+|(model\.rope_scaling|data\.template_args)\.\w+", name):
        return name
    raise UserError(f"unknown key {name}; {did_you_mean(name, list(FIELDS))}")


def split_arguments(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments that are not `key=value`, and those that are."""
    plain = []
    pairs: dict[str, str] = {}
    for argument in argv:
        name, equals, value = argument.removeprefix("--").partition("=")
        if not equals and argument.startswith("-"):
            raise UserError(f"{argument} has no value; write {name}=VALUE")
        if not equals:
            plain.append(argument)
        else:
            pairs.pop(name.strip(), None)  # the last one wins, also over another spelling of the key
            pairs[name.strip()] = value
    return plain, pairs


def typed(name: str, text: str, field: Any) -> Any:
    """An argument stays text unless its key can hold null, a list or a mapping."""
    kinds = get_args(field.annotation) if field else ()
    if text == "null" and type(None) in kinds:
        return None
    if text == "null" and field and get_origin(field.annotation) in (list, dict):
        return get_origin(field.annotation)()  # type: ignore[misc]
    nested = field and (get_origin(field.annotation) in (list, dict) or name == "model.rope_scaling")
    return parse_yaml(text, name) if nested and text[:1] + text[-1:] in ("[]", "{}") else text


def spelled(key: str, value: Any) -> Any:
    section, _, name = key.partition(".")
    return SECTIONS[section].spelled(name, value)


def read_overrides(pairs: dict[str, str]) -> Settings:
    settings: Settings = {}
    for name, text in pairs.items():
        key = full_key(name)
        settings[key] = spelled(key, typed(key, text, FIELDS.get(key)))
    return settings


def find_recipe(name: str) -> Path:
    """A recipe here, or else the one of that name that ships with trainlet."""
    for path in (Path(name), HOME / name):
        if path.is_file() and path.suffix not in (".yaml", ".yml", ".py"):
            raise UserError(f"{name} is no .yaml recipe; to train on it, pass data.train={name}")
        if path.is_file():
            return path
    raise UserError(f"{name} is neither a recipe file nor key=value")


def parse_recipe(path: Path, also_known: Collection[str] = ()) -> tuple[Settings, list[str]]:
    """The keys that it sets, and what is wrong with the rest."""
    if path.suffix == ".py":
        from engine.nanogpt_config import parse_nanogpt_config

        return parse_nanogpt_config(path)
    settings, problems = {}, []
    for section, values in load_config(path).items():
        if section not in SECTIONS:
            problems.append(f"{path}: unknown section {section}; {did_you_mean(section, [*SECTIONS, *FIELDS])}")
        elif not isinstance(values, dict | None):
            problems.append(f"{path}: {section} must hold indented `key: value` lines")
        else:
            for name, value in (values or {}).items():
                key = f"{section}.{name}"
                if key in FIELDS or key in also_known:
                    settings[key] = spelled(key, value)
                else:
                    problems.append(f"{path}: unknown key {key}; {did_you_mean(name, list(FIELDS))}")
    return settings, problems


def read_recipe(path: Path, also_known: Collection[str] = ()) -> Settings:
    settings, problems = parse_recipe(path, also_known)
    if problems:
        raise UserError(*problems)
    return settings


def peek_recipe(path: Path) -> Settings:
    """What can be read of it. A recipe that is halfway through an edit must not bar the way to an earlier run."""
    try:
        return {key: value for key, value in parse_recipe(path)[0].items() if value is not None}
    except UserError:
        return {}


def merge(*layers: Settings) -> Settings:
    """Later layers win. A layer's `depth` stands for the keys that it dials, where the layer does not set them."""
    merged: Settings = {}
    for number, layer in enumerate(layers):
        depth = str(layer.get("model.depth"))
        dialled: Settings = {}
        if depth.isdecimal() and int(depth):
            above_the_dial = {key: value for later in layers[number:] for key, value in later.items()}
            dialled = dial(int(depth), merged | dialled_shape(int(depth)) | above_the_dial)
        for part in (dialled, layer):
            for rivals in RIVALS:
                named = {".".join(key.split(".")[:2]) for key, value in part.items() if value not in (None, [], {})}
                chosen = sorted(rivals & named)
                if len(chosen) > 1:
                    raise UserError(f"{' and '.join(chosen)} say the same thing; keep one")
                losers = rivals - named if chosen else set()
                merged = {key: value for key, value in merged.items() if key not in losers}
            merged |= part
    return merged


def explain(error: Any, kind: type[Section], origins: dict[str, str]) -> str:
    """One of pydantic's errors, as a line that names the key."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    key = ".".join(str(part) for part in error["loc"] if re.fullmatch(r"(?!bool$)[\w.-]+", str(part)))
    origin = origins.get(".".join(key.split(".")[:2]), "")
    if error["type"] == "missing":
        return f"{origin}{key} is required"
    if error["type"] == "extra_forbidden":
        nested = SourceConfig if key.startswith("data.sources.") else RopeScaling if kind is TrainerConfig else kind
        return f"{origin}unknown key {key}; {did_you_mean(key, list(nested.model_fields))}"
    if error["input"] is None:
        return f"{origin}{key} has no value; give it one, or remove it"
    if key in FIELDS and error["type"] in ("model_type", "string_pattern_mismatch"):
        return f"{origin}{key} is {error['input']!r}, but takes: {FIELDS[key].description}"
    reason = error["msg"].removeprefix("Input ").split(", unable")[0]
    return f"{origin}{key} is {str(error['input'])[:60]!r}, but {reason[0].lower()}{reason[1:]}"


def explain_all(failure: ValidationError, kind: type[Section], origins: dict[str, str]) -> list[str]:
    """A value that fits neither of two types gets one line, not two."""
    by_key = {
        tuple(part for part in error["loc"] if not re.match(r"bool$|literal\[", str(part))): error
        for error in failure.errors()
    }
    return [explain(error, kind, origins) for error in by_key.values()]


def validate(kind: type[Options], values: dict[str, Any], origins: dict[str, str] | None = None) -> Options:
    try:
        return kind(**values)
    except ValidationError as failure:
        raise UserError(*explain_all(failure, kind, origins or {})) from None


def nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(settings)).items():
        *parents, last = key.split(".")
        node = nested
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[last] = value
    return nested


def make_config(settings: Settings, origins: dict[str, str] | None = None) -> TrainerConfig:
    return validate(TrainerConfig, nest(settings), origins)


def only(settings: Settings, *keys: str) -> TrainerConfig:
    """The default config, but for these keys: for reading a few before the rest can be settled."""
    return make_config({key: settings[key] for key in keys if key in settings})


def flatten(config: TrainerConfig) -> Settings:
    return {f"{name}.{key}": value for name, section in config.model_dump().items() for key, value in section.items()}


def show(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def describe(section: type[BaseModel]) -> str:
    """A line of help for each key."""
    fields = section.model_fields.items()
    rows = ((f"{name}={'...' if field.is_required() else show(field.default)}", field) for name, field in fields)
    return "\n".join(f"  {start:<34}{field.description}" for start, field in rows)


def reference_page() -> str:
    """docs/reference.md."""
    lines = [
        "# Config reference",
        "",
        "Generated from `TrainerConfig` by `make docs`. [config.md](config.md) explains how keys are given.",
    ]
    for name, section in SECTIONS.items():
        lines += ["", f"## {name}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in section.model_fields.items():
            choices = field.examples or [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
            meaning = f"{field.description} ({', '.join(choices)})" if choices else field.description
            lines.append(f"| `{key}` | `{show(field.default)}` | " + meaning.replace("|", "\\|") + " |")
    return "\n".join(lines) + "\n"


def exit_with_help(argv: list[str], text: str) -> None:
    if {"-h", "--help"} & set(argv):
        say(text)
        raise SystemExit(0)
