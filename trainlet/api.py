"""Training and loading from a script or a notebook. Mistakes raise `trainlet.UserError`, and nothing exits."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlet import UserError
from trainlet.renaming import find_require


@dataclass(frozen=True)
class Result:
    """A run's folder, which `load` takes, and the rows of its metrics.jsonl."""

    folder: Path
    metrics: list[dict] = field(repr=False)

    def __str__(self) -> str:
        """So that it names its run, as in `init_from=result` or `fork=f"{result}@400"`."""
        return str(self.folder)


@contextmanager
def own_errors(require: Callable) -> Iterator[None]:
    """One class for the caller to catch, under whichever name the trainer is imported."""
    try:
        yield
    except require("utils:UserError") as error:
        raise UserError(str(error)) from None
    except ModuleNotFoundError as error:
        raise UserError(require("errors:how_to_get")(error)) from None


def as_argument(key: str, value: Any) -> str:
    if isinstance(value, range):
        value = list(value)
    if isinstance(value, list | tuple | dict | None):
        value = json.dumps(value, default=str, ensure_ascii=False)
    return f"{key}={value}"


def train(recipe: str | Path | None = None, **settings: Any) -> Result:
    """As `python train.py RECIPE key=value ...`. Ctrl-C saves the run, and then raises KeyboardInterrupt."""
    require = find_require()
    torch = require("torch")
    arguments = [str(recipe)] if recipe else []
    arguments += map(as_argument, settings, settings.values())
    try:
        with own_errors(require), torch.random.fork_rng(devices=[]), torch.enable_grad():
            folder = require("train:main")(arguments).resolve()
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code > 128:
            raise KeyboardInterrupt(f"{signal.Signals(stop.code - 128).name}; the run is saved") from None
        raise UserError(f"{recipe} is no recipe; docs/reference.md lists the keys") from None
    return Result(folder, list(require("engine.plot:read_metrics")(folder / "metrics.jsonl")))


def load(name: str | Path | Result, **options: Any) -> Any:
    """A frozen `model` with its `tokenizer` and `generate`, of a run, a model's folder, a Hub id or nanoGPT's ckpt.pt.

    The options are `checkpoint`, `device` and `dtype`. `generate(prompt, ...)` takes those of SamplingOptions, and
    gives the prompt and what follows it, or a chat model's answer.
    """
    require = find_require()
    with own_errors(require):
        loaded = require("engine.loading:Writer")(str(name), options)
    loaded.generate = own_errors(require)(loaded.write)
    return loaded
