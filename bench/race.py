"""How the benchmark measures: processes in turn, their time and peak memory, and the table of ratios."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.plot import read_metrics
from utils import HOME, UserError, require, say


@dataclass
class Trial:
    """What one run of one side measured."""

    seconds: float  # the whole process, unless a case puts the time of the measured work here
    peak_gb: float
    lines: list[tuple[float, str]] = field(repr=False)  # its output, and when each line came
    note: dict[str, float] = field(default_factory=dict)

    def find(self, pattern: str) -> list[tuple[float, ...]]:
        return [(when, *map(float, found.groups())) for when, line in self.lines if (found := re.search(pattern, line))]

    def result(self) -> dict[str, float]:
        """Its last line of JSON."""
        return next(json.loads(line) for _, line in reversed(self.lines) if line.startswith(('{"', "{}")))


Sides = dict[str, Callable[[], Trial]]


class Race:
    """Runs the sides of a comparison in turn, each in a process of its own."""

    def __init__(self, repeats: int, scratch: Path, text: Path, device: str) -> None:
        self.repeats, self.scratch, self.text, self.device = repeats, scratch, text, device
        self.numbers = itertools.count()

    def fresh(self) -> Path:
        (folder := self.scratch / str(next(self.numbers))).mkdir()
        return folder

    def run(self, arguments: list[str], cwd: str | Path = HOME, cold: bool = False) -> Trial:
        variables = dict.fromkeys(("TRAINLET_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(self.fresh())) if cold else {}
        if "torch.distributed.run" not in arguments:  # or transformers would spread over all GPUs
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=cwd, env=os.environ | variables, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        lines = [(time.perf_counter() - start, line) for line in process.stdout or []]
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            say("".join(line for _, line in lines[-40:]), sys.stderr)
            raise UserError(f"{' '.join(arguments)[:200]} failed; the end of its output is above")
        return Trial(
            time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024), lines
        )

    def job(self, name: str, **arguments: Any) -> Trial:
        """One of bench/peers.py."""
        trial = self.run(["-m", "bench.peers", name, json.dumps(arguments, default=str)])
        trial.note = trial.result()
        trial.seconds = trial.note.pop("seconds", trial.seconds)
        return trial

    def ours(
        self, recipe: str, cold: bool = False, switch: str = "", ranks: int = 0, **settings: Any
    ) -> tuple[Trial, list[dict[str, Any]]]:
        """A run and its metrics. Neither side samples or plots. A `switch` is one of bench/switches.py."""
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
        script = ["-m", "bench.switches", switch] if switch else ["train.py"]
        with tempfile.TemporaryDirectory(dir=self.scratch) as out:
            usual = {"train": self.text, "out_dir": out, "plot": False, "sample_tokens": 0, "device": "cpu"}
            pairs = [f"{key}={value}" for key, value in (usual | settings).items()]
            trial = self.run([*launcher, *script, recipe, *pairs], cold=cold)
            return trial, read_metrics(Path(out, "metrics.jsonl"))

    def compare(self, title: str, unit: str, ours: Sides, peers: Sides) -> dict[str, list[Trial]]:
        """A ratio is the peer's time over ours, within one round."""
        trials: dict[str, list[Trial]] = {name: [] for name in ours | peers}
        best = list(peers)
        for _ in range(self.repeats):
            for name in [*best, *ours]:
                trials[name].append((ours | peers)[name]())
            best = [min(best, key=lambda name: trials[name][0].seconds)]
        print_table(title, unit, trials, list(ours), best[0])
        return trials


def print_table(title: str, unit: str, trials: dict[str, list[Trial]], ours: list[str], peer: str) -> None:
    say(f"\n{title}\n{'':<34}{unit:>12}  host GB  ratio (lowest to highest)")
    for name, runs in trials.items():
        ratios = sorted(theirs.seconds / mine.seconds for theirs, mine in zip(trials[peer], runs, strict=False))
        seconds = statistics.median(run.seconds for run in runs)
        ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})" * (name in ours)
        notes = "".join(f"  {note} " + "/".join(f"{run.note[note]:.4g}" for run in runs) for note in runs[0].note)
        value = 1 / seconds if unit.endswith("/s") else seconds
        say(f"  {name:<32}{value:>12,.2f}  {max(run.peak_gb for run in runs):>7.2f}  {ratio}{notes}")


def draw_race(trials: dict[str, Trial], to: str) -> None:
    figure = require("matplotlib.figure").Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, trial in trials.items():
        (line,) = axes.plot(*zip(*trial.find(r"^(?:iter|step) [\d/]+: loss ([\d.]+)"), strict=True), alpha=0.45)
        axes.plot(
            trial.seconds, trial.note["loss"], "o", color=line.get_color(), label=f"{name}: {trial.note['loss']:.3f}"
        )
    axes.set(xscale="log", xlabel="seconds since the process started", ylabel="loss", ylim=(1.1, 3))
    axes.set_title("Training loss (lines) and final validation loss (dots)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    figure.legend(fontsize="small", loc="outside lower center", ncols=3)
    figure.savefig(to, dpi=100)
