"""A run's numbers: their means, their health, and where they go: metrics.jsonl, the terminal, and any listeners."""

import json
import math
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from checkpoint import State
from trainer_config import TrainingConfig
from utils import gather, optional, rank, require, say, sum_over_ranks, writing

WINDOW = 50  # steps that a loss is compared with


def means(many: list[dict], prefix: str = "") -> dict[str, float]:
    """Each dict has, by name, a sum and what it is a sum over. Dividing once, over all ranks, avoids means of means."""
    mine = [(name, float(total), float(count)) for sums in many for name, (total, count) in sums.items()]
    totals, counts = Counter[str](), Counter[str]()
    for name, total, count in sum(gather(mine), []):
        totals[name] += total
        counts[name] += count
    return {prefix + name: totals[name] / counts[name] for name in +counts}


def peak_flops(device: torch.device, dtype: str) -> float:
    if device.type == "cuda" and (known := require("speedups:known_peak")(device, dtype)):
        return known
    size = 256 if device.type == "cpu" else 4096
    x = torch.ones(size, size, device=device, dtype=getattr(torch, dtype.removeprefix("pure_")))
    return 2 * size**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].item(), number=1))


def say_evaluation(step: int, values: dict) -> None:
    say(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items() if "expert_" not in name))


class Log:
    """Collects each step's numbers in `state.metrics`. Every rank calls it, and rank 0 writes."""

    def __init__(self, folder: Path, cfg: TrainingConfig, state: State, peak_speed: float) -> None:
        self.path, self.cfg, self.state = folder / "metrics.jsonl", cfg, state
        self.peak_speed = peak_speed
        self.listeners: dict = {}  # by name, functions of an event ("start", "row" or "close") and a row
        self.unchecked: list = []  # each step's loss and gradient norm, still on the device
        self.unlogged: list[dict] = []  # each micro-batch's sums
        self.logged = state.model_copy()  # as it was at the last line
        hidden = True if rank() else None  # with None, tqdm draws only on a terminal
        self.bar = tqdm(total=cfg.max_iters, initial=state.step, unit="step", leave=False, disable=hidden)

    def check(self) -> None:
        """Stop at a NaN, and warn of a spike. Reading a number waits for the device, so steps come in bunches."""
        state = self.state
        for step, loss, norm in self.unchecked:
            loss, norm = sum_over_ranks(float(loss), float(norm))
            is_usual = loss < min(state.recent_losses, default=loss) + 0.5 and math.isfinite(norm)
            if state.spikes or not is_usual:
                require("errors:check_step")(step, loss, norm, state, self.cfg)
            state.recent_losses = [*state.recent_losses[1 - WINDOW :], loss]
        self.unchecked.clear()

    def add(self, values: dict) -> None:
        """Numbers, or tensors of one number, for this step's line."""
        state = self.state
        state.metrics |= {"tokens": state.tokens, "seconds": state.seconds}
        for name, value in values.items():
            number = float(value.full_tensor() if hasattr(value, "full_tensor") else value)  # it may be sharded
            if math.isfinite(number):
                state.metrics[name] = number

    def add_training(self, values: dict) -> None:
        """With the means and the speed since the last time."""
        state, before, self.logged = self.state, self.logged, self.state.model_copy()
        seconds = state.seconds - before.seconds
        speed = (state.tokens - before.tokens) / seconds
        self.add(means(self.unlogged, "train/") | values | {"tokens_per_s": speed, "mfu": speed / self.peak_speed})
        self.unlogged.clear()
        progress = f"loss {state.metrics.get('train/loss', 0):.4f}, {speed:,.0f} tokens/s"
        if self.bar.disable:
            left = seconds / (state.step - before.step) * (self.cfg.max_iters - state.step)
            left = max(0, min(left, 60 * (self.cfg.max_minutes or math.inf) - state.seconds))
            say(f"step {state.step}/{self.cfg.max_iters}: {progress}, {tqdm.format_interval(left)} left")
        self.bar.set_postfix_str(progress, refresh=False)

    def end_step(self) -> None:
        """Write its line, if it has one."""
        row = {"iter": self.state.step} | self.state.metrics
        if self.state.metrics and rank() == 0:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.tell("row", row)
        self.state.metrics = {}

    def tell(self, event: str, row: Any = ()) -> None:
        """A listener that fails is dropped."""
        for name in list(self.listeners):
            listener = self.listeners.pop(name)
            with optional(name):
                listener(event, row)
                self.listeners[name] = listener
