"""Pictures of metrics.jsonl."""

import json
from pathlib import Path
from typing import Any

from storage.atomic import replacing
from utils import require

PANELS = {
    "loss": ("train/loss", "val/loss"),
    "accuracy": ("train/accuracy", "val/accuracy"),
    "reward": ("train/reward", "val/reward"),
    "learning rate": ("lr",),
    "tokens per second": ("tokens_per_s",),
}
STYLES: dict[str, dict[str, Any]] = {"train": {"alpha": 0.4}, "val": {"marker": "o", "markersize": 4}}


def read_metrics(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:  # a kill tore it
            continue
    return rows


def draw(runs: list[Path], to: Path, x: str = "iter") -> None:
    """One panel per quantity and one colour per run. Validation is drawn with dots, over a faint training curve."""
    rows = [read_metrics(run / "metrics.jsonl") for run in runs]
    logged = {name for run in rows for row in run for name in row}
    panels = {title: names for title, names in PANELS.items() if title == "loss" or logged & set(names)}
    figure = require("matplotlib.figure").Figure(figsize=(4.4 * len(panels), 3.6), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, (run, lines) in enumerate(zip(runs, rows, strict=True)):
            for name in names:
                if points := [(row[x], row[name]) for row in lines if name in row and x in row]:
                    split = name.rpartition("/")[0]
                    style = STYLES.get(split, {})
                    label = f" {run.name} {split}".replace("$", r"\$")  # as text: no formulas, and `_x` is not hidden
                    axes.plot(*zip(*points, strict=True), color=f"C{index}", label=label, **style)
        axes.set(title=title, xlabel="step" if x == "iter" else x)
        axes.grid(alpha=0.3)
        if len(names) == 1:
            axes.set_ylim(bottom=0)
        elif axes.lines:
            axes.legend(fontsize="small")
    with replacing(to) as scratch:
        figure.savefig(scratch, format=to.suffix[1:] or "png", dpi=110)
