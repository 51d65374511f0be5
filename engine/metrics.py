"""Where numbers go: metrics.jsonl always, the terminal, the run's plot, and wandb or TensorBoard when asked."""

import importlib.util
import json
import math
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from engine.checkpoint import State
from engine.plot import draw, parse_line
from engine.sharding import whole
from model import Model
from storage.atomic import cannot_write
from trainer_config import TrainerConfig, TrainingConfig
from utils import rank, say

PLOT_SECONDS = 60  # at least this long between two drawings
STEP_OF_LINE = re.compile(rb'\{"iter": (\d+)[,}]')


def say_evaluation(step: int, values: Mapping[str, float]) -> None:
    shown = [f"{name} {value:.4f}" for name, value in values.items() if "/" in name and "expert_" not in name]
    say(f"step {step}: {', '.join(shown)}")


class Log:
    """Records the metrics of a launch that goes from `step` to `last_step`. Every rank calls it, and rank 0 writes."""

    def __init__(self, folder: Path, config: TrainerConfig, run_id: str, step: int, last_step: int) -> None:
        self.folder, self.path = folder, folder / "metrics.jsonl"
        self.first_step, self.last_step = step, last_step
        self.plots = config.training.plot and rank() == 0 and importlib.util.find_spec("matplotlib") is not None
        self.time_limit = 60 * (config.training.max_minutes or math.inf)
        self.started = time.monotonic()
        self.next_plot = self.started + PLOT_SECONDS
        self.last: dict[str, Any] = {}  # the file's last line, and where it starts
        self.last_start = 0
        self.last_update: dict[str, Any] = {}  # the last line with a learning rate that an earlier launch wrote
        self.wandb: Any = None
        self.board: Any = None
        self.probes: list[Any] = []
        hidden = rank() > 0 or not sys.stderr.isatty()
        self.bar = tqdm(total=last_step, initial=step, unit="step", dynamic_ncols=True, leave=False, disable=hidden)
        if rank() > 0:
            return
        self.cut_after(step)
        if config.training.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / "tensorboard", purge_step=step and step + 1)  # as in cut_after
        if config.training.wandb_log:
            with self.side_show("wandb"):
                from engine.wandb_run import start_wandb

                self.wandb = start_wandb(folder, config, run_id)

    def watch(self, model: Model, optimizer: Optimizer, state: State, cfg: TrainingConfig) -> None:
        """Attach what the config asks to see of the model's insides."""
        if cfg.log_layers or cfg.log_attention or cfg.profile_steps:
            from engine.probes import attach_probes

            self.probes = attach_probes(cfg, model, optimizer, state, self.folder)

    def cut_after(self, step: int) -> None:
        """Later steps will be made again. A line that a kill tore goes too."""
        last = last_update = b"{}"
        end = 0
        self.path.touch()
        with self.path.open("r+b") as file:
            for line in file:
                found = STEP_OF_LINE.match(line)
                if not line.endswith(b"\n") or (found and int(found[1]) > step):
                    break
                last, self.last_start = line, end
                last_update = line if b'"lr"' in line else last_update
                end += len(line)
            file.truncate(end)
        self.last, self.last_update = parse_line(last), parse_line(last_update)

    @contextmanager
    def side_show(self, what: str) -> Iterator[None]:
        """Its failure never stops training."""
        try:
            yield
        except Exception as error:
            say(f"warning: {what} failed, and training goes on without it ({str(error)[:200]})")
            if what == "wandb":
                self.wandb = None
            elif what == "TensorBoard":
                self.board = None

    def write(self, step: int, metrics: Mapping[str, float | Tensor]) -> None:
        """Record numbers, or tensors of one number. A step has one line, which a second call for it adds to."""
        values = {name: whole(value).item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        for probe in self.probes:
            values |= probe.read()
        self.show(step, values)
        if rank() > 0:
            return
        row = {"iter": step} | {name: value for name, value in values.items() if math.isfinite(value)}
        if self.last.get("iter") == step:
            self.last |= row
        else:
            self.last, self.last_start = row, self.path.stat().st_size
        self.replace_end(json.dumps(self.last, default=float).encode() + b"\n")
        if self.wandb:
            with self.side_show("wandb"):
                self.wandb.log(row)
        if self.board:
            with self.side_show("TensorBoard"):
                for name in row.keys() - {"iter"}:
                    self.board.add_scalar(name, row[name], step)
        if "train/loss" not in values and time.monotonic() > self.next_plot:
            self.plot()

    def replace_end(self, line: bytes) -> None:
        """Write from `last_start` on. If the disk is full, what stood there is put back."""
        with self.path.open("r+b", buffering=0) as file:
            file.seek(self.last_start)
            before = file.read()
            file.seek(self.last_start)
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError as error:
                with suppress(OSError):
                    file.truncate(self.last_start + len(before))
                    file.seek(self.last_start)
                    file.write(before)
                raise cannot_write(self.path, error) from None
            file.truncate()

    def show(self, step: int, values: dict[str, float]) -> None:
        if any(name.startswith(("val/", "task/", "eval_train/")) for name in values):
            say_evaluation(step, values)
        elif "train/loss" in values and "tokens_per_s" in values:
            loss, speed = values["train/loss"], f"{values['tokens_per_s']:,.0f} tokens/s"
            if self.bar.disable:
                pace = (time.monotonic() - self.started) / (step - self.first_step)
                time_left = max(0, self.time_limit - values["seconds"])
                left = tqdm.format_interval(min(pace * (self.last_step - step), time_left))
                say(f"step {step}/{self.last_step}: loss {loss:.4f}, {speed}, {left} left")
            else:
                self.bar.set_postfix_str(f"loss {loss:.3f}, {speed}", refresh=False)

    def plot(self) -> None:
        started = time.monotonic()
        if self.plots:
            with self.side_show("the plot"):
                draw([self.folder], self.folder / "metrics.png")
        self.next_plot = started + max(PLOT_SECONDS, 50 * (time.monotonic() - started))  # a long run takes longer

    def close(self) -> None:
        self.bar.close()
        self.plot()
        for probe in self.probes:
            with self.side_show("the trace"):
                probe.close()
        if self.board:
            with self.side_show("TensorBoard"):
                self.board.close()
        if self.wandb:
            with self.side_show("wandb"):
                self.wandb.finish()
