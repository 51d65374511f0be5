"""Pictures of metrics.jsonl. A run starts this file by itself, with its folder, so it imports nothing of ours."""

import json
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

PANEL_OF = {
    "train/loss": "loss",
    "val/loss": "loss",
    "eval_train/loss": "loss",
    "train/accuracy": "accuracy",
    "val/accuracy": "accuracy",
    "train/reward": "reward",
    "val/reward": "reward",
    "lr": "learning rate",
    "tokens_per_s": "tokens per second",
}
STYLES: dict = {"train": {"alpha": 0.4}, "val": {"marker": "."}}
MOST_POINTS = 4000  # of one curve


def read_metrics(path: Path) -> Iterator[dict]:
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a kill tore it
                yield json.loads(line)


def curves(path: Path, x: str) -> dict[str, list]:
    """The points of each quantity that is drawn. Of a long run, evenly spaced ones and the last."""
    points = defaultdict(list)
    for row in read_metrics(path):
        for name in filter(PANEL_OF.get, row):
            points[name].append((row[x], row[name]))
    return {name: [*every[: -1 : 1 + len(every) // MOST_POINTS], every[-1]] for name, every in points.items()}


def draw(runs: list[Path], to: Path, x: str = "iter") -> None:
    """One panel per quantity and one colour per run. Validation is drawn with dots, over a faint training curve."""
    panels = defaultdict(list)
    for index, run in enumerate(runs):
        for name, points in curves(run / "metrics.jsonl", x).items():
            split = name.rpartition("/")[0]
            style = {"color": f"C{index}"} | STYLES.get(split, {})
            panels[PANEL_OF[name]].append((f"{run.name} {split}", [points], style))
    draw_panels(panels or {"loss": []}, x, to, 4.4)


def draw_panels(panels: dict, x: str, to: Path, width: float) -> None:
    """A panel's curves have a label, the points of each seed, and a style. A band spans the lowest to the highest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * len(panels), 4), layout="constrained")
    for title, axes in figure.subplot_mosaic([list(panels)]).items():
        axes.set(title=title, xlabel=x.replace("iter", "steps"), xscale="log" if x == "flops" else "linear")
        axes.grid(alpha=0.3)
        for label, points, style in panels[title]:
            xs, ys = np.reshape(points, (len(points), -1, 2)).T
            label = " " + label.replace("$", r"\$")  # as text: no formulas, and `_x` is not hidden
            axes.plot(xs.mean(1), ys.mean(1), label=label, **style)
            axes.fill_between(xs.mean(1), ys.min(1), ys.max(1), facecolor=style["color"], alpha=0.2)
            axes.legend(fontsize="x-small")
    temporary = to.with_name(f".{to.name}.{uuid.uuid4().hex[:12]}.tmp")
    figure.savefig(temporary, format=to.suffix[1:], dpi=110)
    temporary.replace(to)


if __name__ == "__main__":
    draw([Path(sys.argv[1])], Path(sys.argv[1], "metrics.png"))
