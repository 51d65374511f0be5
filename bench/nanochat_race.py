"""The `nanochat` case: training time until trainlet has the validation loss that nanochat ends with."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.dial_runs import RECIPE, DialRuns
from bench.nanochat_peer import WARM_UP
from bench.race import Trial, print_table
from engine.hardware import pick_dtype
from utils import UserError, say

SCALES = [0.5, 1.0, 2.0]  # of the peer's rates; the best at the first seed counts
SLOPE = 0.3  # a guess at how far the loss falls when a run is e times as long
CLOSE_ENOUGH, TRIES = 0.015, 5


def next_length(losses: dict[int, float], target: float) -> int:
    """The loss is taken to fall with the logarithm of the length: between two runs, as it did from one to the other."""
    short = max((length for length, loss in losses.items() if loss > target), default=0)
    long = min((length for length, loss in losses.items() if loss <= target), default=0)
    slope = SLOPE
    if 0 < short < long:
        slope = (losses[short] - losses[long]) / math.log(long / short)
    known = short or long
    excess = losses[known] - target + CLOSE_ENOUGH / 2  # aims a little below the target
    growth = math.exp(min(2, excess / slope))
    return math.ceil(known * growth)


def shortest_run(run: Callable[[int], Trial], target: float, steps: int, most: int) -> Trial:
    """Of whole runs, each with its own decay, the shortest found to reach `target`. If none does, it takes for ever."""
    trials: dict[int, Trial] = {}
    while steps not in trials and len(trials) < TRIES:
        trials[steps] = run(steps)
        excess = trials[steps].note["loss"] - target
        if not -CLOSE_ENOUGH <= excess <= 0:
            losses = {length: trial.note["loss"] for length, trial in trials.items()}
            steps = min(most, next_length(losses, target))
    if reached := [length for length, trial in trials.items() if trial.note["loss"] <= target]:
        return trials[min(reached)]
    trials[max(trials)].seconds = math.inf
    return trials[max(trials)]


class NanochatRace:
    """Both sides get the same rows in the same order, and the same shape, precision and threads."""

    def __init__(self, ours: DialRuns, checkout: str, steps: int, compile: bool) -> None:
        self.ours, self.race, self.settings = ours, ours.race, ours.settings
        self.checkout, self.steps, self.compile = Path(checkout).resolve(), steps, compile
        self.dtype = pick_dtype("auto", torch.device(self.race.device))

    def peer(self, seed: int, scales: list[float]) -> tuple[Trial, int]:
        """Its best run, and the steps that the corpus is enough for."""
        folder = self.race.fresh()
        arguments = [f"{key}={value}" for key, value in (self.settings | {"seed": seed, "out_dir": folder}).items()]
        shape = self.race.job("write_rows", arguments=[RECIPE, *arguments], steps=self.steps, folder=folder)
        most = int(shape.note.pop("steps_in_an_epoch"))
        if most < self.steps:
            raise UserError(f"{self.race.text} has tokens for {most} steps of {self.steps}; give more, or lower steps")
        job = partial(self.race.job, "nanochat", checkout=self.checkout, folder=folder, shape=shape.note, seed=seed)
        trials = [job(scale=s, device=self.race.device, dtype=self.dtype, compile=self.compile) for s in scales]
        for trial in trials:
            say(f"nanochat, seed {seed}: {trial.seconds:.0f} s, {json.dumps(trial.note)}")
        return min(trials, key=lambda trial: trial.note["loss"]), most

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
                run = partial(self.ours.run, name=name, seed=seed, **settings)
                trials[name].append(shortest_run(run, peer.note["loss"], guess, most))
        title = f"Time to nanochat's loss after {self.steps} steps, at depth {self.settings['depth']}, in {self.dtype}"
        if not self.compile:
            title += "; nanochat is not compiled"
        if self.steps <= WARM_UP:
            title += f"; nanochat is still in its warm-up of {WARM_UP} steps"
        print_table(title, "seconds", trials, list(sides), "nanochat")
