"""The `nanochat` case: training time until trainlet has the validation loss that nanochat ends with.

Both sides get the same rows in the same order, and the same shape, precision and threads.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from tools.bench.race import TIMED, Options, Trial, job, native_dtype, print_table, train
from utils import say

CONTEXT, ROWS = 256, 16
SCALES = [0.5, 1.0, 2.0]  # of the peer's rates; the best at the first seed counts
SIDES: dict = {"trainlet": {}, "trainlet, ngram=1": {"ngram": 1}}
SLOPE = 0.3  # the least that the loss is taken to fall when a run is e times as long
MARGIN = 0.0075  # the search aims this far below the target, and ends within this of its aim
TRIES = 5


def shortest_run(run: Callable[[int], Trial], target: float, steps: int, most: int) -> Trial:
    """Of whole runs, each with its own decay, the shortest found to reach `target`. If none does, it takes for ever.

    The loss is taken to fall with the logarithm of the length, as steeply as it did since the first run.
    """
    trials: dict = {}
    first, slope = steps, SLOPE
    while steps not in trials and len(trials) < TRIES:
        trial = trials[steps] = run(steps)
        if steps != first:
            slope = max(SLOPE, (trials[first]["loss"] - trial["loss"]) / math.log(steps / first))
        excess = trial["loss"] - target + MARGIN
        if abs(excess) > MARGIN:
            steps = min(most, math.ceil(steps * math.exp(min(2, excess / slope))))
    reached = [length for length in trials if trials[length]["loss"] <= target]
    return trials[min(reached)] if reached else trial | {"seconds": math.inf}


def timed(name: str, side: Callable, steps: int, **settings: Any) -> Trial:
    """A run with its training time. The first two steps may compile, so each counts as a usual one."""
    trial = side(max_iters=steps, **settings)
    trial |= {"seconds": sum(trial["times"][2:]) + 2 * median(trial["times"]), "steps": steps}
    say(f"{name}, seed {settings['seed']}: {steps} steps, {trial['seconds']:.1f} s, loss {trial['loss']:.4f}")
    return trial


def race(options: Options) -> None:
    # What differs from configs/gpu.yaml. The loss is taken once, on all of the validation text.
    settings: dict = {"depth": options.depth, "tokenizer": "bpe", "bpe_vocab_size": 1024 * options.depth}
    settings |= {"block_size": CONTEXT, "batch_size": ROWS, "gradient_accumulation_steps": 1}
    settings |= {"train": options.text, "device": options.device, "dtype": native_dtype(options.device)}
    settings |= TIMED | {"val": options.val or [], "eval_interval": 10**9, "eval_tokens": 0}
    steps = options.steps or 200 * (options.depth + 1)

    trials: dict[str, list[Trial]] = defaultdict(list)
    scales, nanochat = SCALES, partial(job, "nanochat", checkout=options.nanochat)
    for seed in range(1, options.repeats + 1):
        settings["seed"] = seed
        tries = [timed(f"nanochat x {scale}", nanochat, steps, scale=scale, **settings) for scale in scales]
        peer = min(tries, key=lambda trial: trial["loss"])
        trials["nanochat"].append(peer)
        scales = [peer["rate scale"]]
        for name, changes in SIDES.items():
            guess = trials[name][-1]["steps"] if trials[name] else steps / (1.5 if changes else 2.3)
            run = partial(timed, name, partial(train, "gpu"), **settings | changes)
            trials[name].append(shortest_run(run, peer["loss"], math.ceil(guess), peer["epoch"]))
    print_table(f"Time to nanochat's loss at depth {options.depth}; its first 40 steps warm up", trials, "nanochat")
