"""Pictures of metrics.jsonl. A run starts this file by itself, with its folder, so it imports nothing of ours."""

import json
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

PANELS = {
    "loss": ("train/loss", "val/loss", "eval_train/loss"),
    "accuracy": ("train/accuracy", "val/accuracy"),
    "reward": ("train/reward", "val/reward"),
    "learning rate": ("lr",),
    "tokens per second": ("tokens_per_s",),
}
STYLES: dict[str, dict[str, Any]] = {"train": {"alpha": 0.4}, "val": {"marker": "o", "markersize": 4}}
MOST_POINTS = 4000  # of one curve


def metric_rows(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a kill tore it
                yield json.loads(line)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return list(metric_rows(path))


def curves(path: Path, x: str) -> dict[str, list]:
    """The points of each quantity that is drawn. Of a long run, evenly spaced ones and the last."""
    points = defaultdict(list)
    drawn = {name for names in PANELS.values() for name in names}
    for row in metric_rows(path):
        for name in drawn & row.keys() if x in row else ():
            points[name].append((row[x], row[name]))
    return {name: [*every[: -1 : 1 + len(every) // MOST_POINTS], every[-1]] for name, every in points.items()}


def draw(runs: list[Path], to: Path, x: str = "iter") -> None:
    """One panel per quantity and one colour per run. Validation is drawn with dots, over a faint training curve."""
    from matplotlib.figure import Figure

    all_curves = [curves(run / "metrics.jsonl", x) for run in runs]
    logged = {name for of_run in all_curves for name in of_run}
    panels = {title: names for title, names in PANELS.items() if title == "loss" or logged & set(names)}
    figure = Figure(figsize=(4.4 * len(panels), 3.6), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, (run, of_run) in enumerate(zip(runs, all_curves, strict=True)):
            for name in names:
                if points := of_run.get(name):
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
    temporary = to.with_name(f".{to.name}.{uuid.uuid4().hex[:12]}.tmp")
    figure.savefig(temporary, format=to.suffix[1:] or "png", dpi=110)
    temporary.replace(to)


if __name__ == "__main__":
    draw([Path(sys.argv[1])], Path(sys.argv[1], "metrics.png"))
