"""How the benchmark measures: processes in turn, their time and peak memory, and a table of ratios."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from utils import HOME, UserError, say

# For runs that are only timed.
TIMED: dict = {"log_interval": 1, "eval_at_start": False, "eval_tokens": 1}


@dataclass
class Trial:
    """What one run of one side measured."""

    seconds: float  # the whole process, unless a case puts the time of the measured work here
    peak_gb: float = 0
    output: str = ""
    notes: dict[str, float] = field(default_factory=dict)


Sides = dict[str, Callable[[], Trial]]


def native_dtype(device: str) -> str:
    return "bfloat16" if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else "float32"


def fresh() -> Path:
    """An empty folder, which goes when the benchmark ends."""
    return Path(tempfile.mkdtemp())


def as_arguments(settings: dict) -> list[str]:
    return [f"{name}={value}" for name, value in settings.items()]


def run(*arguments: str, cwd: Path = HOME, cold: bool = False) -> Trial:
    """Python in a process of its own. It sees one GPU, or transformers would spread over all."""
    variables = dict(os.environ, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    if cold:
        variables["TRAINLET_CACHE"] = variables["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    log = fresh() / "output.txt"
    start = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=variables, stdout=file, stderr=file)
    _, status, usage = os.wait4(process.pid, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    trial = Trial(time.perf_counter() - start, usage.ru_maxrss * unit / 1e9, log.read_text())
    if status:
        say(trial.output[-4000:], sys.stderr)
        raise UserError(f"{' '.join(arguments)[:200]} failed; the end of its output is above")
    return trial


def job(name: str, **arguments: Any) -> Trial:
    """Call a function of jobs.py in a process of its own. What it returns becomes the notes, and the time."""
    result = fresh() / "result.json"
    trial = run("-m", "tools.bench.jobs", name, json.dumps(arguments, default=str), str(result))
    trial.notes = json.loads(result.read_text())
    trial.seconds = trial.notes.pop("seconds", trial.seconds)
    return trial


def train(recipe: str, cold: bool = False, **settings: Any) -> tuple[Trial, list[dict[str, float]]]:
    """A run of train.py that neither samples nor plots, and its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        usual = {"out_dir": folder, "plot": False, "sample_tokens": 0, "device": "cpu"}
        trial = run("train.py", f"configs/{recipe}.yaml", *as_arguments(usual | settings), cold=cold)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return trial, [json.loads(line) for line in lines]


def prepare(recipe: str, **settings: Any) -> np.ndarray:
    """The ids of the file in `train`, as a run with these settings has them."""
    output = run("-m", "tools.prepare", f"configs/{recipe}.yaml", *as_arguments(settings)).output
    file = re.findall(r"tokens in (.*\.tokens)", output)[0]
    return np.memmap(file, np.uint16, "r", offset=1024)


def compare(title: str, unit: str, repeats: int, ours: Sides, peers: Sides) -> None:
    """The first round runs every peer, and later rounds only the fastest."""
    sides = peers | ours
    trials = {name: [side()] for name, side in sides.items()}
    best = min(peers, key=lambda name: trials[name][0].seconds)
    for _ in range(repeats - 1):
        for name in [best, *ours]:
            trials[name].append(sides[name]())
    print_table(title, unit, trials, best)


def print_table(title: str, unit: str, trials: dict[str, list[Trial]], peer: str) -> None:
    """A ratio is the peer's time over a side's, within one round."""
    say(f"\n{title}\n{'':<34}{unit:>12}  host GB  ratio (lowest to highest)")
    for name, runs in trials.items():
        seconds = median(trial.seconds for trial in runs)
        value = 1 / seconds if unit.endswith("/s") else seconds
        line = f"  {name:<32}{value:>12,.2f}  {max(trial.peak_gb for trial in runs):>7.2f}"
        if name != peer:
            ratios = [theirs.seconds / mine.seconds for theirs, mine in zip(trials[peer], runs, strict=False)]
            line += f"  {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        for note in runs[0].notes:
            line += f"  {note} " + "/".join(f"{trial.notes[note]:.4g}" for trial in runs)
        say(line)
