"""Several runs as one study: which share a setting, what sets the settings apart, and whether their losses compare."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import State, saved_steps
from engine.plot import read_metrics
from resume import but_for, find_checkpoint, read_record, resolved, show
from settings import FIELDS, Settings, full_key, make_config, merge, only
from trainer_config import dialled_shape, dialled_training
from utils import digest

# These change how a run is watched or where it lies, and not what it learns. The seed is pooled.
NO_SETTING = re.compile(
    r"outputs\..*|data\.show_example|parallel\.timeout|training\.(seed|out_dir|overwrite|plot|tensorboard|wandb_.*"
    r"|log_.*|profile_steps|sample_tokens|save_.*|always_save_checkpoint|keep_steps|eval_at_start|eval_only|dry_run)"
)
Row = dict[str, Any]


@dataclass
class Measured:
    """One run: its settings, and the rows of its metrics that have the metric under study."""

    folder: Path
    settings: Settings
    rows: list[Row]
    finished: bool
    tokenizer: str
    val_data: str
    code: dict[str, int]  # checksums of the source
    seed: int
    lineage: str  # for a fork: its parents' settings, but for their seeds, and the steps at which it left them

    @property
    def size(self) -> str:
        return show([self.settings[f"model.{key}"] for key in ("n_layer", "n_embd", "n_hidden")])


@dataclass
class Setting:
    """The runs that differ only in their seed. `keys` are those in which it differs from the other settings."""

    keys: dict[str, str]
    runs: list[Measured]

    def last(self, name: str) -> list[float]:
        return [run.rows[-1][name] for run in self.runs if name in run.rows[-1]]

    def mean(self, name: str) -> float:
        return float(np.mean(values)) if (values := self.last(name)) else math.nan

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.keys.items()) or self.runs[0].folder.name


def saved_state(run: Path) -> State | None:
    """That of its newest checkpoint, whose tensors are not read."""
    return find_checkpoint(run, "last", kinds=()).state if saved_steps(run) else None


def is_finished(record: dict, state: State) -> bool:
    """Whether a resume would have nothing to do."""
    config = make_config(record["settings"])
    late = state.seconds >= 60 * (config.max_minutes or math.inf)
    stalled = state.stalls >= (config.early_stopping or math.inf)
    return state.evaluated and (state.step >= record["last_step"] or late or stalled)


def studied_settings(record: dict) -> Settings:
    settings = resolved(record["settings"])
    return {key: plain_number(value) for key, value in settings.items() if not NO_SETTING.fullmatch(key)}


def plain_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def lineage(record: dict, step: int) -> str:
    """What a fork of this run at this step shares with the forks of its other seeds."""
    settings = but_for(studied_settings(record), ["training.fork"])
    return digest(settings, step, record.get("parent", {}).get("lineage"))


def measure(folder: Path, metric: str) -> Measured:
    record, state = read_record(folder), saved_state(folder)
    rows = [row for row in read_metrics(folder / "metrics.jsonl") if metric in row]
    return Measured(
        folder,
        studied_settings(record),
        [row | {"flops": row.get("tokens", 0) * record["flops_per_token"]} for row in rows],
        finished=state is not None and is_finished(record, state),
        tokenizer=record["tokenizer"],
        val_data=record.get("val_data") or (state.val_data if state else ""),
        code=record.get("code", {}),
        seed=record["settings"]["training.seed"],
        lineage=record.get("parent", {}).get("lineage", ""),
    )


def differing_keys(runs: list[Measured]) -> list[str]:
    """Without those that only follow `depth`."""

    def follows_depth(key: str, settings: Settings) -> bool:
        if not (depth := settings["model.depth"]):
            return False
        sizes = only(settings, r"model\..*|(block|batch)_size|gradient_accumulation_steps")
        return merge(dialled_shape(depth), dialled_training(sizes)).get(key, ...) == settings.get(key)

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({show(run.settings.get(key)) for run in runs}) > 1]
    return [key for key in differing if not all(follows_depth(key, run.settings) for run in runs)]


def group(runs: list[Measured]) -> list[Setting]:
    """An unfinished run is not pooled with those that have come further."""
    first_of_lineage: dict[str, Measured] = {}
    for run in (run for run in runs if run.lineage):  # forks of seeds of one setting go by the first one's parent
        run.settings["training.fork"] = first_of_lineage.setdefault(run.lineage, run).settings["training.fork"]
    names = {}
    for key in differing_keys(runs):
        bare = key.partition(".")[2]
        names[key] = bare if key in FIELDS and full_key(bare) == key else key
    settings: dict[tuple[str, ...], Setting] = {}
    for run in runs:
        keys = {name: cell(run.settings.get(key)) for key, name in names.items()}
        if not all(other.finished for other in runs):
            keys["unfinished_at"] = "" if run.finished else str(run.rows[-1]["iter"])
        settings.setdefault(tuple(keys.values()), Setting(keys, [])).runs.append(run)
    return list(settings.values())


def cell(value: Any) -> str:
    return ",".join(map(show, value)) if isinstance(value, list) and value else show(value)


def doubts(runs: list[Measured], metric: str) -> list[str]:
    """Why these runs' values of `metric` may not compare."""

    def two_that_differ(among: list[Measured], trait: Any) -> str | None:
        other = next((run for run in among if trait(run) != trait(among[0])), None)
        return f"{among[0].folder} and {other.folder}" if other else None

    def is_same(first: Measured, second: Measured) -> bool:
        return (first.seed, first.settings) == (second.seed, second.settings)

    def val_text(run: Measured) -> str:
        keys = ["val"] if run.settings["data.val"] else ["train", "sources", "val_fraction"]
        return show([run.settings[f"data.{key}"] for key in keys])

    found = []
    if pair := two_that_differ(runs, lambda run: run.settings["training.objective"].replace("distill", "pretrain")):
        found.append(f"{pair} have different objectives, so their {metric} does not compare")
    if "loss" in metric and (pair := two_that_differ(runs, lambda run: run.tokenizer)):
        found.append(f"{pair} have different tokenizers, so losses do not compare; metric=val/bpb, bits per byte, does")
    if pair := two_that_differ([run for run in runs if run.code], lambda run: run.code):
        found.append(f"{pair} ran different code; their launches.jsonl says how")
    if twin := next((b for a, b in itertools.combinations(runs, 2) if is_same(a, b)), None):
        found.append(f"{twin.folder} has another run's settings and seed, so the spread is too small")
    by_tokenizer = [[run for run in runs if run.tokenizer == name] for name in {run.tokenizer for run in runs}]
    pairs = [two_that_differ(alike, lambda run: run.val_data) for alike in by_tokenizer]
    pairs += [two_that_differ(runs, val_text)] if len(by_tokenizer) > 1 else []
    if metric.startswith("val/") and (pair := next(filter(None, pairs), None)):
        found.append(f"{pair} were validated on different rows, so their {metric} does not compare exactly")
    return found


def fit_power_law(x: list[float], y: list[float]) -> tuple[float, float, float]:
    """The floor, factor and exponent of y = floor + factor x^-exponent. Under four points cannot show a floor."""
    logs, values = np.log(x), np.array(y)
    fits = []
    for floor in np.linspace(0, values.min(), 2000, endpoint=False) if len(x) > 3 else [0.0]:
        slope, intercept = np.polyfit(logs, np.log(values - floor), 1)
        error = np.square(floor + np.exp(intercept + slope * logs) - values).sum()
        fits.append((float(error), float(floor), math.exp(intercept), -float(slope)))
    return min(fits)[1:]


def scaling_law(settings: list[Setting], metric: str) -> str | None:
    """Through the best finished setting of each size, if there are three sizes or more."""
    best: dict[str, Setting] = {}
    for setting in sorted(settings, key=lambda setting: setting.mean(metric)):
        if setting.runs[0].finished and setting.mean("flops") > 0 and setting.mean(metric) > 0:
            best.setdefault(setting.runs[0].size, setting)
    flops, values = ([setting.mean(name) for setting in best.values()] for name in ("flops", metric))
    if len(set(flops)) < 3 or not re.search("loss|bpb", metric):
        return None
    floor, factor, exponent = fit_power_law(flops, values)
    miss = max(abs(floor + factor * x**-exponent - y) for x, y in zip(flops, values, strict=True))
    law = f"{floor:.3f} + " * bool(floor) + f"{factor:.4g} x FLOPs^{-exponent:.4f}"
    return f"scaling law over {len(best)} sizes: {metric} = {law}; it misses a size by at most {miss:.3f}"
