"""Training and loading from a script or a notebook. Mistakes raise `trainlet.UserError`, and nothing exits."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlet.apart import trainer_module


class UserError(ValueError):
    """Bad input. Its text has a line for each cause, with the fix."""


@dataclass(frozen=True)
class Result:
    """A run's folder, which `load` takes, and the rows of its metrics.jsonl."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)

    def __str__(self) -> str:
        """So that it names its run, as in `init_from=result` or `fork=f"{result}@400"`."""
        return str(self.folder)


@contextmanager
def own_errors() -> Iterator[None]:
    """One class for the caller to catch, under whichever name the trainer is imported."""
    theirs = trainer_module("utils").UserError
    try:
        yield
    except theirs as error:
        raise UserError(str(error)) from None


def as_arguments(settings: dict[str, Any]) -> list[str]:
    """A section's name may hold a dict of its keys."""
    arguments = []
    for key, value in settings.items():
        if isinstance(value, dict) and key in trainer_module("trainer_config").SECTIONS:
            arguments += as_arguments({f"{key}.{name}": inner for name, inner in value.items()})
        elif value is None or isinstance(value, list | tuple | range | dict):
            value = list(value) if isinstance(value, range) else value
            arguments.append(f"{key}={json.dumps(value, default=str, ensure_ascii=False)}")
        else:
            arguments.append(f"{key}={value}")
    return arguments


def train(recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Result:
    """As `python train.py RECIPE key=value ...`. Ctrl-C saves the run, and then raises KeyboardInterrupt."""
    script, torch = trainer_module("train"), trainer_module("utils").torch
    arguments = ([os.fspath(recipe)] if recipe else []) + as_arguments(settings)
    try:
        with own_errors(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            folder = script.main(arguments).resolve()
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code > 128:
            raise KeyboardInterrupt(f"{signal.Signals(stop.code - 128).name}; the run is saved") from None
        raise UserError(f"{recipe} is no recipe; docs/reference.md lists the keys") from None
    metrics = folder / "metrics.jsonl"
    return Result(folder, trainer_module("engine.plot").read_metrics(metrics) if metrics.exists() else [])


class LoadedModel:
    """A trained `model`, frozen and on its device, with its `tokenizer`."""

    def __init__(self, model: Any, tokenizer: Any, write: Any) -> None:
        self.model, self.tokenizer, self.write = model, tokenizer, write

    def generate(self, prompt: str | list[dict[str, Any]] = "", **options: Any) -> str:
        """The prompt and what follows it, or a chat model's answer. The options are those of SamplingOptions."""
        with own_errors():
            return self.write(prompt, **options)


def load(name: str | os.PathLike[str] | Result, **options: Any) -> LoadedModel:
    """A run, a model's folder, a Hub id or nanoGPT's ckpt.pt. The options are `checkpoint`, `device` and `dtype`."""
    with own_errors():
        writer = trainer_module("engine.loading").Writer(str(name), options)
    return LoadedModel(writer.model, writer.tokenizer, writer.write)
