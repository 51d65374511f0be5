"""The `nanochat` case: training time until trainlet has the validation loss that nanochat ends with."""

import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.race import Race, Trial, print_table
from engine.hardware import pick_dtype
from utils import UserError, say

CONTEXT, ROWS = 256, 16
SCALES = [0.5, 1.0, 2.0]  # of the peer's rates; the best at the first seed counts
SLOPE = 0.3  # a guess at how far the loss falls when a run is e times as long
CLOSE_ENOUGH, TRIES = 0.015, 5


def training_time(seconds: list[float]) -> float:
    """The first two steps may compile, so each counts as a usual one."""
    return sum(seconds[2:]) + len(seconds[:2]) * statistics.median(seconds)


def shortest_run(run: Callable[[int], Trial], target: float, steps: int, most: int) -> Trial:
    """Of whole runs, each with its own decay, the shortest found to reach `target`. If none does, it takes for ever."""
    trials: dict[int, Trial] = {}
    while steps not in trials and len(trials) < TRIES:
        trials[steps] = run(steps)
        excess = trials[steps].note["loss"] - target
        if not -CLOSE_ENOUGH <= excess <= 0:
            steps = min(most, math.ceil(steps * math.exp(min(2, (excess + CLOSE_ENOUGH / 2) / SLOPE))))
    if reached := [length for length, trial in trials.items() if trial.note["loss"] <= target]:
        return trials[min(reached)]
    trials[max(trials)].seconds = math.inf
    return trials[max(trials)]


class NanochatRace:
    """Both sides get the same rows in the same order, and the same shape, precision and threads."""

    def __init__(self, race: Race, checkout: str, val: str | None, depth: int, steps: int, compile: bool) -> None:
        self.race, self.checkout, self.steps, self.compile = race, Path(checkout).resolve(), steps, compile
        self.dtype = pick_dtype("auto", torch.device(race.device))
        self.settings: dict[str, Any] = {"depth": depth, "tokenizer": "bpe", "bpe_vocab_size": 1024 * depth}
        self.settings |= {"block_size": CONTEXT, "batch_size": ROWS, "gradient_accumulation_steps": 1}
        self.settings |= {"train": race.text, "device": race.device, "eval_tokens": 0}
        self.settings |= {"val": Path(val).resolve()} if val else {}

    def peer(self, seed: int, scales: list[float]) -> tuple[Trial, int]:
        """Its best run, and the steps that the corpus is enough for."""
        folder = self.race.fresh()
        arguments = [f"{key}={value}" for key, value in (self.settings | {"seed": seed, "out_dir": folder}).items()]
        shape = self.race.job("write_rows", arguments=["configs/gpu.yaml", *arguments], steps=self.steps, folder=folder)
        most = int(shape.note.pop("steps_in_an_epoch"))
        if most < self.steps:
            raise UserError(f"{self.race.text} has tokens for {most} steps of {self.steps}; give more, or lower steps")
        job = partial(self.race.job, "nanochat", checkout=self.checkout, folder=folder, shape=shape.note, seed=seed)
        trials = [job(scale=s, device=self.race.device, dtype=self.dtype, compile=self.compile) for s in scales]
        for trial in trials:
            say(f"nanochat, seed {seed}: {trial.seconds:.0f} s, {json.dumps(trial.note)}")
        return min(trials, key=lambda trial: trial.note["loss"]), most

    def ours(self, steps: int, **settings: Any) -> Trial:
        settings |= {"max_iters": steps, "log_interval": 1, "eval_at_start": False, "eval_interval": 10**9}
        trial, metrics = self.race.ours("configs/gpu.yaml", **self.settings, **settings)
        clock = [0.0, *(row["seconds"] for row in metrics)]
        trial.seconds = training_time([later - earlier for earlier, later in zip(clock, clock[1:], strict=False)])
        said = next(line for _, line in trial.lines if " parameters; " in line)
        parameters = int(said.split(" parameters; ")[0].split()[-1].replace(",", ""))
        trial.note = {"loss": metrics[-1]["val/loss"], "M parameters": parameters / 1e6, "steps": steps}
        say(f"trainlet, seed {settings['seed']}: {trial.seconds:.0f} s, {json.dumps(trial.note)}")
        return trial

    def run(self) -> None:
        sides: dict[str, dict[str, Any]] = {"trainlet": {}, "trainlet, ngram=1": {"ngram": 1}}
        trials: dict[str, list[Trial]] = {name: [] for name in [*sides, "nanochat"]}
        scales = SCALES
        for seed in range(1, self.race.repeats + 1):
            peer, most = self.peer(seed, scales)
            trials["nanochat"].append(peer)
            scales = [peer.note["rate scale"]]
            for name, settings in sides.items():
                first_guess = math.ceil(self.steps / (1.8 if settings else 3.8))
                guess = int(trials[name][-1].note["steps"]) if trials[name] else first_guess
                run = partial(self.ours, seed=seed, **settings)
                trials[name].append(shortest_run(run, peer.note["loss"], guess, most))
        title = f"Time to nanochat's loss after {self.steps} steps, at depth {self.settings['depth']}, in {self.dtype}"
        print_table(title, "seconds", trials, list(sides), "nanochat")
