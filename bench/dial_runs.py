"""Whole runs of the size dial on BPE tokens, as the `nanochat` and `ideas` cases make them."""

import json
import statistics
from pathlib import Path
from typing import Any

from bench.race import Race, Trial
from utils import say

RECIPE = "configs/gpu.yaml"
CONTEXT, ROWS = 256, 16


def training_time(seconds: list[float]) -> float:
    """The first two steps may compile, so each counts as a usual one."""
    return sum(seconds[2:]) + len(seconds[:2]) * statistics.median(seconds)


class DialRuns:
    """Only the batch, the tokenizer and the length differ from the recipe."""

    def __init__(self, race: Race, val: str | None, depth: int) -> None:
        self.race = race
        self.settings: dict[str, Any] = {"depth": depth, "tokenizer": "bpe", "bpe_vocab_size": 1024 * depth}
        self.settings |= {"block_size": CONTEXT, "batch_size": ROWS, "gradient_accumulation_steps": 1}
        self.settings |= {"train": race.text, "device": race.device, "eval_tokens": 0}
        self.settings |= {"val": Path(val).resolve()} if val else {}

    def run(self, steps: int, name: str, **settings: Any) -> Trial:
        """Its time is that of training alone, and its loss that on all of the validation text."""
        settings |= {"max_iters": steps, "log_interval": 1, "eval_at_start": False, "eval_interval": 10**9}
        trial, metrics = self.race.ours(RECIPE, **self.settings, **settings)
        clock = [0.0, *(row["seconds"] for row in metrics)]
        trial.seconds = training_time([later - earlier for earlier, later in zip(clock, clock[1:], strict=False)])
        said = next(line for _, line in trial.lines if " parameters; " in line)
        parameters = int(said.split(" parameters; ")[0].split()[-1].replace(",", ""))
        trial.note = {"loss": metrics[-1]["val/loss"], "M parameters": parameters / 1e6, "steps": steps}
        say(f"{name}, seed {settings['seed']}: {trial.seconds:.1f} s, {json.dumps(trial.note)}")
        return trial
