"""When a launch is refused: all else that is wrong with its config, so that one round of fixes is enough."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from engine.choices import Objectives, unknown_choices
from engine.effects import idle_keys
from engine.settings import Settings, explain_all, merge, nest, parse_recipe, read_overrides
from trainer_config import TrainerConfig
from utils import UserError


def with_all_problems(
    error: UserError, recipe: Path | None, pairs: dict[str, str], objectives: Objectives
) -> UserError:
    """`recipe` is None for a resume, of which only the arguments can be judged apart from the run."""
    found = list(error.args)
    try:
        for problem in problems(recipe, pairs, objectives):
            found.append(problem)
    except UserError as last:  # nothing more can be told after it
        found += last.args
    named = [line for line in found if not any(other.endswith(f": {line}") for other in found)]  # with their file
    return UserError(*dict.fromkeys(named))


def problems(path: Path | None, pairs: dict[str, str], objectives: Objectives) -> Iterator[str]:
    """Each stage goes on without the keys that the one before it faulted."""
    overrides: Settings = {}
    unknown: list[str] = []
    for name, text in pairs.items():
        try:
            overrides |= read_overrides({name: text})
        except UserError as error:
            unknown += error.args
    recipe, unknown_in_recipe = parse_recipe(path) if path else ({}, [])
    unknown += unknown_in_recipe
    yield from unknown
    given = merge(recipe, overrides)
    origins = {key: f"{path}: " for key in recipe.keys() - overrides.keys()}
    faulted: set[str] = set()
    try:
        TrainerConfig.model_validate(nest(given), context=[])
    except ValidationError as failure:
        yield from explain_all(failure, TrainerConfig, origins)
        faulted = {str(error["loc"][1]) for error in failure.errors()}
    if path is None or given.get("training.init_from", "scratch") != "scratch":  # which brings keys of its own
        return
    conflicts: list[str] = []
    sound = {key: value for key, value in given.items() if key.split(".")[1] not in faulted}
    config = TrainerConfig.model_validate(nest(sound), context=conflicts)
    yield from unknown_choices(config.training, objectives)
    if config.training.objective in objectives:
        objective = objectives[config.training.objective]
        conflicts += idle_keys(config, recipe, overrides, objective.idle_keys(config))[0]
        try:
            objective.check_config(config)
        except UserError as error:
            conflicts += error.args
    faulted |= set(re.findall(r"did you mean (?:\w+\.)?(\w+)", " ".join(unknown)))
    yield from (conflict for conflict in conflicts if not faulted & set(re.findall(r"\w+", conflict)))  # their doing
