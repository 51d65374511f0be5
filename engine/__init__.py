"""Other ways to run, each imported by the setting that asks for it; and the extras that any run may have."""

import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

from engine.provenance import recorder


def add_extras(launch: Any, log: Any) -> None:
    """As listeners of the log."""
    log.listeners["launches.jsonl"] = recorder(launch, log.state.step)
    if log.cfg.plot and find_spec("matplotlib"):
        log.listeners["the plot"] = plotter(launch.folder)


def plotter(folder: Path) -> Callable:
    """Keeps metrics.png current. Another process draws it, so that training never waits for matplotlib."""
    command: list = [sys.executable, "-P", Path(__file__).with_name("plot.py"), folder]
    drawn = monotonic()

    def draw(event: str, row: dict) -> None:
        nonlocal drawn
        if event == "close":
            subprocess.check_call(command)
        elif "val/loss" in row and monotonic() > drawn + 60:
            subprocess.Popen(command)
            drawn = monotonic()

    return draw
