"""Several runs as one study: which share a setting, what sets the settings apart, and whether their losses compare."""

import itertools
import math
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from textwrap import shorten

import numpy as np

from checkpoint import State, saved_steps
from engine.plot import read_metrics
from resume import but_for, find_checkpoint, read_record, resolved, show
from settings import Settings, merge, only
from trainer_config import dialled_shape, dialled_training
from utils import digest

# These change how a run is watched or where it lies, and not what it learns. The seed is pooled.
NO_SETTING = re.compile(
    r"outputs\..*|data\.show_example|parallel\.timeout|training\.(seed|out_dir|overwrite|plot|tensorboard|wandb_.*"
    r"|log_.*|profile_steps|sample_tokens|save_.*|always_save_checkpoint|keep_steps|eval_at_start|eval_only|dry_run"
    r"|accept_new_data)"
)
SPLIT_BY = ("train", "sources", "val_fraction")  # these decide the validation text, without `val`


def studied_settings(record: dict) -> Settings:
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in resolved(record["settings"]).items()
        if not NO_SETTING.fullmatch(key)
    }


def lineage(record: dict, step: int) -> str:
    """What a fork of this run at this step shares with the forks of its other seeds."""
    settings = but_for(studied_settings(record), ["training.fork"])
    return digest(settings, step, record.get("parent", {}).get("lineage"))


class Run:
    """Its settings, code and data, and the rows of its metrics that have the metric under study."""

    def __init__(self, folder: Path, metric: str) -> None:
        record = read_record(folder)
        self.folder = folder
        self.settings = settings = studied_settings(record)
        self.rows = [row for row in read_metrics(folder / "metrics.jsonl") if metric in row]
        state = find_checkpoint(folder, kinds=()).state if saved_steps(folder) else State()
        late = state.seconds >= 60 * (settings["training.max_minutes"] or math.inf)
        stalled = state.stalls >= (settings["training.early_stopping"] or math.inf)
        # Whether a resume would have nothing to do.
        self.finished = state.evaluated and (state.step >= record["last_step"] or late or stalled)
        best_loss = dict(state.val_losses).get(state.best_step, math.nan)  # of the checkpoint that export takes
        for row in self.rows:
            row |= {"steps": row["iter"], "flops": row["tokens"] * record["flops_per_token"], "best_loss": best_loss}
        self.seed = record["settings"]["training.seed"]
        self.lineage = record.get("parent", {}).get("lineage")
        self.objective = settings["training.objective"].replace("distill", "pretrain")  # they have one val/loss
        self.tokenizer, self.val_rows = record["tokenizer"], record.get("val_data", "")
        self.val_text = settings["data.val"] or [settings["data." + key] for key in SPLIT_BY]

        # Code and data may have changed at a fork or a resume, and all that made these weights counts.
        launches = [*read_metrics(folder / "launches.jsonl"), record]
        if parent := record.get("parent"):
            launches += read_metrics(Path(parent["folder"], "launches.jsonl"))
        self.code = defaultdict(set)  # the checksums of each file that it used
        for launch in launches:
            for name, mark in launch.get("code", {"train.py": 0}).items():  # unknown code is other code
                self.code[name].add(mark)
        train_rows = sorted({launch.get("data", "") for launch in launches})
        settings["run.data"] = digest(train_rows, self.val_rows.partition(" ")[0])[:6]  # less the count of rows


def mean(runs: list[Run], name: str) -> float:
    """Of their last values."""
    return fmean(run.rows[-1].get(name, math.nan) for run in runs)


def follows_depth(key: str, settings: Settings) -> bool:
    """Whether `depth` would give the key this value."""
    if not (depth := settings["model.depth"]):
        return False
    sizes = only(settings, r"model\..*|(block|batch)_size|gradient_accumulation_steps")
    return (key, settings[key]) in merge(dialled_shape(depth), dialled_training(sizes)).items()


def note_edits(runs: list[Run]) -> None:
    """Code becomes a setting: the files that these runs used in several versions, and a checksum of each run's."""
    used = [item for run in runs for item in run.code.items()]
    last = dict(used)
    edited = sorted({name for name, marks in used if marks != last[name]})
    for run in runs:
        marks = [sorted(run.code[name]) for name in edited]
        run.settings["run.code"] = f"{shorten(' '.join(edited), 60)} {digest(marks)[:6]}"


def pool_seeds(runs: list[Run]) -> list[tuple[dict[str, str], list[Run]]]:
    """For each setting, the keys that set it apart, and its runs. An unfinished run is not pooled with later ones."""
    note_edits(runs)
    parents: dict[str, str] = {}
    for run in runs:
        if run.lineage:  # forks of the seeds of one setting go by the first one's parent
            run.settings["training.fork"] = parents.setdefault(run.lineage, run.settings["training.fork"])
    keys = [key for key in runs[0].settings if len({show(run.settings[key]) for run in runs}) > 1]
    keys = [key for key in keys if not all(follows_depth(key, run.settings) for run in runs)]
    all_finished = all(run.finished for run in runs)
    pools: dict = {}
    for run in runs:
        cells = {key.partition(".")[2]: cell(run.settings[key]) for key in keys}
        if not all_finished:
            cells["unfinished_at"] = "" if run.finished else str(run.rows[-1]["iter"])
        pools.setdefault(str(cells), (cells, []))[1].append(run)
    return list(pools.values())


def cell(value: object) -> str:
    return ",".join(map(show, value)) if isinstance(value, list) and value else show(value)


def doubts(runs: list[Run], metric: str) -> list[str]:
    """Why these runs' values of `metric` may not compare, each with the first two runs that it is true of."""
    found: dict[str, str] = {}
    for a, b in itertools.combinations(runs, 2):
        same_ids = a.tokenizer == b.tokenizer
        same_val = a.val_rows == b.val_rows if same_ids and a.val_rows and b.val_rows else a.val_text == b.val_text
        reasons = {
            "have different objectives, so their metrics do not compare": a.objective != b.objective,
            "have different tokenizers; metric=val/bpb compares across them": "loss" in metric and not same_ids,
            "have one setting and seed, so the spread is too small": a.seed == b.seed and a.settings == b.settings,
            "were validated on different rows, so they do not compare exactly": "val/" in metric and not same_val,
        }
        for reason in filter(reasons.get, reasons):
            found.setdefault(reason, f"{a.folder} and {b.folder} {reason}")
    return list(found.values())


def fit_power_law(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """The floor, factor and exponent of y = floor + factor x^exponent. Under four points cannot show a floor."""
    fits = []
    for floor in np.linspace(0, min(y), 2000 if len(x) > 3 else 1, endpoint=False):
        exponent, intercept = np.polyfit(np.log(x), np.log(y - floor), 1)
        factor = math.exp(intercept)
        fits.append((math.dist(floor + factor * x**exponent, y), floor, factor, exponent))
    return min(fits)[1:]


def scaling_law(pools: list[list[Run]], metric: str) -> str | None:
    """Through the best finished setting of each size, if there are three sizes or more. `pools` has the best first."""
    best: dict = {}
    for runs in pools:
        size = str([runs[0].settings[f"model.{key}"] for key in ("n_layer", "n_embd", "n_hidden")])
        point = mean(runs, "flops"), mean(runs, metric)
        if runs[0].finished and min(point) > 0:
            best.setdefault(size, point)
    if len(dict(best.values())) < 3 or not re.search("loss|bpb", metric):
        return None
    flops, values = np.transpose(list(best.values()))
    floor, factor, exponent = fit_power_law(flops, values)
    miss = max(abs(floor + factor * flops**exponent - values))
    law = f"{floor:.3f} + " * bool(floor) + f"{factor:.4g} x FLOPs^{exponent:.4f}"
    return f"scaling law over {len(best)} sizes: {metric} = {law}; it misses a size by at most {miss:.3f}"
