"""One row for each setting of some runs, with their seeds pooled. Other code or data gets a row of its own.

python -m tools.compare out_dir='GROUP/*'
python -m tools.compare out_dir='GROUP/*,OTHER' to=table.csv,curves.png x=flops
"""

import csv
import re
from pathlib import Path
from statistics import stdev
from typing import Literal

from checkpoint import run_folder
from data.listing import expand
from engine.plot import draw_panels
from engine.study import Run, doubts, mean, pool_seeds, scaling_law
from options import parse_options, runs_root
from resume import is_run, no_run
from trainer_config import Names, Section
from utils import UserError, replacing, run_command, say, warn, write_atomically

Table = list[list[str]]  # the first row is the header
FORMULA = re.compile(r"(?a)^(?=[=+\-@\t\r])(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)")  # a number is none
COLUMNS = {"best_loss": ".4f", "val/bpb": ".4f", "steps": ".0f", "tokens": ".0f", "flops": ".3g", "seconds": ".1f"}


class Options(Section):
    """The keys of this command."""

    out_dir: Names  # runs, groups of runs or patterns, separated by commas
    metric: str = "val/loss"  # a name in metrics.jsonl, whose last value counts; val/bpb is bits per byte
    to: Names = []  # files to write: the table as .csv or .md, the curves as .png, .svg or .pdf
    x: Literal["iter", "steps", "tokens", "flops", "seconds"] = "steps"  # the curves' horizontal axis


def find_runs(pattern: str) -> list[Path]:
    """Among the runs, or else from here. A folder that is no run stands for the runs in it."""
    root = runs_root()
    for named in (run_folder(pattern, root), Path(pattern)):
        paths = expand(str(named))
        folders = [inner for path in paths for inner in ([path] if is_run(path) else path.glob("[!.]*"))]
        if found := sorted(filter(is_run, folders)):
            return found
    raise no_run(Path(root, pattern), root)


def make_table(pools: list, metric: str) -> Table:
    """The spread is the standard deviation over seeds. Tokens, FLOPs and seconds are one run's, on average."""
    rows = []
    for cells, runs in pools:
        values = [run.rows[-1][metric] for run in runs]
        row = cells | {"runs": str(len(runs)), metric: f"{mean(runs, metric):.4f}"}
        row["spread"] = f"{stdev(values):.4f}" if len(runs) > 1 else ""
        row |= {name: format(mean(runs, name), form).replace("nan", "") for name, form in COLUMNS.items()}
        if "code" in cells or "data" in cells:  # a checksum does not say which runs these are
            row["names"] = ",".join(str(run.folder) for run in runs)
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text).replace("\n", " ")

    header, *rows = (f"| {' | '.join(map(escaped, row))} |\n" for row in table)
    return "".join([header, "|" + "---|" * len(table[0]) + "\n", *rows])


def draw(pools: list, metric: str, x: str, to: Path) -> None:
    """Each setting's curve, at the trained steps that all of its seeds have."""
    curves = []
    for index, (cells, runs) in enumerate(pools):
        steps = set.intersection(*({row["iter"] for row in run.rows} for run in runs)) - {0}
        points = [[(row[x], row[metric]) for row in run.rows if row["iter"] in steps] for run in runs]
        label = " ".join(map("=".join, cells.items())) or runs[0].folder.name
        marker = ".x+"[index // 10 % 3]  # the colours repeat after ten
        curves.append((label, points, {"color": f"C{index}", "marker": marker, "markersize": 4}))
    draw_panels({metric: curves}, x, to, 7.5)


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    if options.x != "steps" and all(name.endswith((".csv", ".md")) for name in options.to):
        warn("x does nothing without a picture, such as to=curves.png")
    metric, runs = options.metric, []
    folders = {folder.resolve(): folder for pattern in options.out_dir for folder in find_runs(pattern)}
    for folder in folders.values():
        if (run := Run(folder, metric)).rows:
            runs.append(run)
        else:
            warn(f"{folder} has no {metric} yet, and is left out")
    if not runs:
        raise UserError(f"none of these runs has logged {metric}; set metric to a name in their metrics.jsonl")
    more_is_better = bool(re.search("accuracy|reward", metric))
    pools = sorted(pool_seeds(runs), key=lambda pool: mean(pool[1], metric), reverse=more_is_better)
    for doubt in doubts(runs, metric):
        warn(doubt)
    table = make_table(pools, metric)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    if law := scaling_law([runs for _, runs in pools], metric):
        say(law)
    for name in options.to:
        to = Path(name).expanduser()
        kind = to.suffix.lower()
        to.parent.mkdir(parents=True, exist_ok=True)
        if kind == ".csv":
            with replacing(to) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
                # A spreadsheet takes what follows an apostrophe as text.
                csv.writer(file).writerows([FORMULA.sub("'", cell) for cell in row] for row in table)
        elif kind == ".md":
            write_atomically(to, as_markdown(table))
        elif kind in (".png", ".svg", ".pdf"):
            draw(pools, metric, options.x, to)
        else:
            raise UserError(f"to={to} is of no kind that this writes; end it in .csv, .md, .png, .svg or .pdf")
        say(f"wrote {to}")


if __name__ == "__main__":
    run_command(main)
