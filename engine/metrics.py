"""Where numbers go: metrics.jsonl always, the progress bar, the run's plot, and wandb when asked."""

import importlib.util
import json
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from tqdm import tqdm

from engine.plot import draw, read_metrics
from engine.run import Run
from storage.atomic import write_atomically
from utils import gather, rank, say

Sums = dict[str, tuple[Tensor | float, Tensor | float]]  # name -> (a sum, what it is a sum over)
PLOT_SECONDS = 60  # at least this long between two drawings


class Means:
    """Sums that stay on the device until they are read. Dividing once, at the end, avoids means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, sums: Sums, prefix: str = "") -> None:
        for name, (total, count) in sums.items():
            pair = self.sums[prefix + name]
            pair[0], pair[1] = pair[0] + total, pair[1] + count

    def read(self) -> dict[str, float]:
        """The means over all ranks since the last reading."""
        everyone = Means()
        for sums in gather({name: (float(total), float(count)) for name, (total, count) in self.sums.items()}):
            everyone.add(dict(sums))
        self.sums.clear()
        return {name: total / count for name, (total, count) in everyone.sums.items() if count}


class Log:
    def __init__(self, run: Run, step: int) -> None:
        self.run, self.path, self.active = run, run.folder / "metrics.jsonl", rank() == 0 and run.writes
        self.last: dict[str, Any] = {}  # the file's last line, and where it starts
        self.last_start = 0
        self.wandb: Any = None
        self.drawn = time.monotonic()
        cfg = run.config.training
        hidden = not self.active or not sys.stderr.isatty()
        self.bar = tqdm(total=cfg.max_iters, initial=step, unit="step", dynamic_ncols=True, leave=False, disable=hidden)
        self.started, self.first_step = time.monotonic(), step
        if not self.active:
            return
        rows = (
            [row for row in read_metrics(self.path) if row["iter"] <= step]
            if run.resumed and self.path.exists()
            else []
        )
        lines = [json.dumps(row) + "\n" for row in rows]  # later steps will be made again
        write_atomically(self.path, "".join(lines))
        self.last, self.last_start = rows[-1] if rows else {}, sum(map(len, lines[:-1]))
        if cfg.wandb_log:
            self.guard("wandb", self.start_wandb)

    def start_wandb(self) -> None:
        import wandb

        cfg, mode = self.run.config.training, os.environ.get("WANDB_MODE")
        options: dict[str, Any] = {
            "project": cfg.wandb_project, "name": cfg.wandb_run_name or self.run.folder.name, "dir": self.run.folder,
            "id": self.run.record["id"], "config": self.run.config.model_dump(),
        }  # fmt: skip
        logged_in = wandb.login(prompt=False, verify=False)
        settings = wandb.Settings(init_timeout=30, finish_timeout=30, console="off")
        if logged_in and mode not in ("offline", "disabled"):
            self.guard(
                "wandb's server",
                lambda: setattr(self, "wandb", wandb.init(**options, resume="allow", settings=settings)),
            )
        if self.wandb is None:
            say(
                f"wandb is {'not online' if logged_in or mode else 'not logged in'}: "
                "logging offline, for `wandb sync` later"
            )
            self.wandb = wandb.init(**options, mode="disabled" if mode == "disabled" else "offline", settings=settings)
        self.wandb.define_metric("*", step_metric="iter")  # not wandb's own step, which drops replayed steps

    def guard(self, what: str, action: Callable[[], object]) -> None:
        """A side show never stops training."""
        try:
            action()
        except Exception as error:
            say(f"warning: {what} failed, and training goes on without it ({str(error)[:200]})")
            self.wandb = None if what == "wandb" else self.wandb

    def write(self, step: int, values: dict[str, float]) -> None:
        """Record `values`. A step has one line, so a second call for it rewrites that line."""
        if any(name.startswith("val/") for name in values):
            say(
                f"step {step}: "
                + ", ".join(
                    f"{name} {value:.4f}" for name, value in values.items() if "/" in name and "expert_" not in name
                )
            )
        elif "train/loss" in values and self.bar.disable:
            total, pace = (
                self.run.config.training.max_iters,
                (time.monotonic() - self.started) / (step - self.first_step),
            )
            left = tqdm.format_interval(pace * (total - step))
            say(
                f"step {step}/{total}: loss {values['train/loss']:.4f}, "
                f"{values['tokens_per_s']:,.0f} tokens/s, {left} left"
            )
        elif "train/loss" in values:
            self.bar.set_postfix_str(
                f"loss {values['train/loss']:.3f}, {values['tokens_per_s']:,.0f} tokens/s", refresh=False
            )
        if not self.active:
            return
        row = {"iter": step} | {name: value for name, value in values.items() if math.isfinite(value)}
        if self.last.get("iter") == step:
            self.last |= row
        else:
            self.last, self.last_start = row, self.path.stat().st_size
        with self.path.open("r+b") as file:
            file.seek(self.last_start)
            file.write(json.dumps(self.last).encode() + b"\n")
            file.truncate()
        if self.wandb:
            self.guard("wandb", lambda: self.wandb.log(row))
        if "val/loss" in values and time.monotonic() - self.drawn > PLOT_SECONDS:
            self.plot()

    def plot(self) -> None:
        if self.active and self.run.config.training.plot and importlib.util.find_spec("matplotlib"):
            self.guard("the plot", lambda: draw([self.run.folder], self.run.folder / "metrics.png"))
        self.drawn = time.monotonic()

    def close(self) -> None:
        self.bar.close()
        self.plot()
        if self.wandb:
            self.guard("wandb", self.wandb.finish)
