"""One row for each setting of some runs, with their seeds pooled.

python -m tools.compare out_dir='GROUP/*'
python -m tools.compare out_dir='GROUP/*,OTHER' to=table.csv,curves.png x=flops
"""

import csv
import glob
import math
import os
import re
import statistics
from pathlib import Path
from typing import Any, Literal

import numpy as np

from engine.study import Setting, doubts, group, measure, scaling_law
from options import key, parse_options, runs_root
from resume import is_run, no_run
from trainer_config import Names, Section
from utils import UserError, replacing, require, run_command, say, warn, write_atomically

Table = list[list[str]]  # the first row is the header
PICTURES = (".png", ".svg", ".pdf")


class Options(Section):
    """The keys of this command."""

    out_dir: Names = key(..., "runs, groups of runs or patterns, separated by commas")
    metric: str = key("val/loss", "a name in metrics.jsonl, whose last value counts; val/bpb is bits per byte")
    to: Names = key([], "files to write: the table as .csv or .md, the curves as .png, .svg or .pdf")
    x: Literal["iter", "steps", "tokens", "flops", "seconds"] = key("steps", "steps, tokens, flops or seconds")


def find_runs(patterns: list[str]) -> list[Path]:
    runs: dict[Path, Path] = {}
    root = runs_root()
    for pattern in map(os.path.expanduser, patterns):
        found: list[Path] = []
        for start in (root, ""):
            named = Path(start, pattern)
            paths = [named] if named.exists() else map(Path, glob.glob(os.path.join(glob.escape(start), pattern)))
            folders = [inner for path in paths for inner in ([path] if is_run(path) else path.glob("[!.]*"))]
            found = found or sorted(filter(is_run, folders))
        if not found:
            raise no_run(Path(root, pattern), root)
        runs |= {run.resolve(): run for run in found}
    return list(runs.values())


def make_table(settings: list[Setting], metric: str) -> Table:
    """The spread is the standard deviation over seeds. Tokens, FLOPs and seconds are one run's, on average."""
    means = {"iter": ".0f", "tokens": ".0f", "flops": ".3g", "seconds": ".1f"}
    if metric == "val/loss" and any(setting.last("val/bpb") for setting in settings):
        means = {"val/bpb": ".4f"} | means
    table = [[*settings[0].keys, "runs", metric, "spread", *(name.replace("iter", "steps") for name in means)]]
    for setting in settings:
        values = setting.last(metric)
        spread = f"{statistics.stdev(values):.4f}" if len(values) > 1 else ""
        others = [
            "" if math.isnan(setting.mean(name)) else f"{setting.mean(name):{form}}" for name, form in means.items()
        ]
        table.append([*setting.keys.values(), str(len(values)), f"{setting.mean(metric):.4f}", spread, *others])
    return table


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))

    header, *rows = (f"| {' | '.join(map(escaped, row))} |\n" for row in table)
    return "".join([header, "|" + "---|" * len(table[0]) + "\n", *rows])


def band(setting: Setting, metric: str, x: str) -> Any:
    """At each trained step that all its seeds have: the mean of x, and the metric's lowest, mean and highest."""
    by_step = [{row["iter"]: row for row in run.rows if row["iter"] and x in row} for run in setting.runs]
    steps = sorted(set.intersection(*map(set, by_step)))
    xs, ys = (np.array([[rows[step][name] for step in steps] for rows in by_step], float) for name in (x, metric))
    return xs.mean(0), ys.min(0), ys.mean(0), ys.max(0)


def draw(settings: list[Setting], metric: str, x: str, to: Path) -> None:
    def plain(text: str) -> str:
        return " " + text.replace("$", r"\$")  # no formulas, and a label that starts with `_` is not hidden

    figure = require("matplotlib.figure").Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    for index, setting in enumerate(settings):
        xs, lowest, mean, highest = band(setting, metric, "iter" if x == "steps" else x)
        style = {"color": f"C{index}", "linestyle": ["-", "--", ":"][index // 10 % 3]}
        axes.plot(xs, mean, marker="o" if len(xs) < 40 else "", markersize=3, label=plain(setting.label), **style)
        axes.fill_between(xs, lowest, highest, color=style["color"], alpha=0.2, linewidth=0)
    axes.set(xlabel=x, ylabel=plain(metric), xscale="log" if x == "flops" else "linear")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small")
    with replacing(to) as scratch:
        figure.savefig(scratch, format=to.suffix[1:].lower(), dpi=110)


def write(to: Path, table: Table, settings: list[Setting], options: Options) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    if to.suffix.lower() in PICTURES:
        draw(settings, options.metric, options.x, to)
    elif to.suffix.lower() == ".md":
        write_atomically(to, as_markdown(table))
    else:
        with replacing(to) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(table)
    say(f"wrote {to}")


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    metric, targets = options.metric, [Path(name).expanduser() for name in options.to]
    for to in targets:
        if to.suffix.lower() not in (".csv", ".md", *PICTURES):
            raise UserError(f"to={to} is of no kind that this writes; end it in .csv, .md, .png, .svg or .pdf")
    if "x" in options.model_fields_set and not any(to.suffix.lower() in PICTURES for to in targets):
        raise UserError("x does nothing without a picture; add to=curves.png, or drop it")
    found = [measure(folder, metric) for folder in find_runs(options.out_dir)]
    runs = [run for run in found if run.rows]
    if not runs:
        raise UserError(f"none of these runs has logged {metric}; set metric to a name in their metrics.jsonl")
    for run in found:
        if not run.rows:
            warn(f"{run.folder} has no {metric} yet, and is left out")
    for doubt in doubts(runs, metric):
        warn(doubt)
    sign = -1 if re.search("accuracy|reward", metric) else 1
    settings = sorted(group(runs), key=lambda setting: sign * setting.mean(metric))
    table = make_table(settings, metric)
    say(as_text(table))
    if law := scaling_law(settings, metric):
        say(law)
    for to in targets:
        write(to, table, settings, options)


if __name__ == "__main__":
    run_command(main)
