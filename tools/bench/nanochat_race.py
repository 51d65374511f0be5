"""The `nanochat` case: training time until trainlet has the validation loss that nanochat ends with.

Both sides get the same rows in the same order, and the same shape, precision and threads.
"""

import math
import re
from collections.abc import Callable
from functools import partial

from tools.bench.nanochat_peer import WARM_UP, training_time
from tools.bench.options import Options
from tools.bench.race import Trial, fresh, job, native_dtype, prepare, print_table, train
from utils import UserError, say

CONTEXT, ROWS = 256, 16
SCALES = [0.5, 1.0, 2.0]  # of the peer's rates; the best at the first seed counts
SIDES: dict = {"trainlet": {}, "trainlet, ngram=1": {"ngram": 1}}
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
    losses = {}
    while steps not in trials and len(trials) < TRIES:
        trials[steps] = run(steps)
        losses[steps] = trials[steps].notes["loss"]
        if not target - CLOSE_ENOUGH <= losses[steps] <= target:
            steps = min(most, next_length(losses, target))
    if reached := [length for length, loss in losses.items() if loss <= target]:
        return trials[min(reached)]
    trials[max(trials)].seconds = math.inf
    return trials[max(trials)]


def dial_settings(options: Options) -> dict:
    """What differs from configs/gpu.yaml. The loss is taken once, on all of the validation text."""
    settings = {"depth": options.depth, "tokenizer": "bpe", "bpe_vocab_size": 1024 * options.depth}
    settings |= {"block_size": CONTEXT, "batch_size": ROWS, "gradient_accumulation_steps": 1}
    settings |= {"train": options.text, "device": options.device, "dtype": native_dtype(options.device)}
    settings |= {"log_interval": 1, "eval_at_start": False, "eval_interval": 10**9, "eval_tokens": 0}
    if options.val:
        settings["val"] = options.val
    return settings


def our_run(name: str, settings: dict, steps: int) -> Trial:
    trial, metrics = train("gpu", max_iters=steps, **settings)
    trial.seconds = training_time([0, *(row["seconds"] for row in metrics)])
    parameters = re.findall(r"([\d,]+) parameters", trial.output)[0].replace(",", "")
    trial.notes = {"loss": metrics[-1]["val/loss"], "M parameters": int(parameters) / 1e6, "steps": steps}
    say(f"{name}, seed {settings['seed']}: {trial.seconds:.1f} s, {trial.notes}")
    return trial


def best_peer_run(options: Options, steps: int, seed: int, scales: list[float]) -> Trial:
    file = fresh() / "rows.pt"
    job("record_rows", file=file, max_iters=steps, seed=seed, **dial_settings(options))
    peer = partial(job, "nanochat", checkout=options.nanochat, file=file, seed=seed, device=options.device)
    trials = []
    for scale in scales:
        trial = peer(scale=scale, compile=options.try_compiled)
        trial.notes["rate scale"] = scale
        say(f"nanochat, seed {seed}: {trial.seconds:.1f} s, {trial.notes}")
        trials.append(trial)
    return min(trials, key=lambda trial: trial.notes["loss"])


def race(options: Options) -> None:
    steps, settings = options.steps or 200 * (options.depth + 1), dial_settings(options)
    tokens = len(prepare("gpu", **settings)) * (1 if options.val else 0.99)
    most = int(tokens / CONTEXT - 2) // ROWS  # so that no token is seen twice
    if most < steps:
        raise UserError(f"{options.text} has tokens for {most} steps of {steps}; give more, or lower steps")
    trials: dict[str, list[Trial]] = {name: [] for name in [*SIDES, "nanochat"]}
    scales = SCALES
    for seed in range(1, options.repeats + 1):
        peer = best_peer_run(options, steps, seed, scales)
        trials["nanochat"].append(peer)
        scales = [peer.notes["rate scale"]]
        for name, changes in SIDES.items():
            guess = trials[name][-1].notes["steps"] if trials[name] else steps / (1.8 if changes else 3.8)
            run = partial(our_run, name, settings | changes | {"seed": seed})
            trials[name].append(shortest_run(run, peer.notes["loss"], math.ceil(guess), most))
    title = f"Time to nanochat's loss after {steps} steps, at depth {options.depth}, in {settings['dtype']}"
    if not options.try_compiled:
        title += "; nanochat is not compiled"
    if steps <= WARM_UP:
        title += f"; nanochat is still in its warm-up of {WARM_UP} steps"
    print_table(title, "seconds", trials, "nanochat")
