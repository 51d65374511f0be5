"""The cases against nanoGPT: its recipes, and the speed of its models. Trainer can stand in for the latter."""

import itertools
import math
import pickle
import re
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tools.bench.options import Options
from tools.bench.race import TIMED, Sides, Trial, as_arguments, compare, fresh, job, native_dtype, prepare, run, train
from utils import say

Settings = dict

# From nanoGPT's README and its config/train_shakespeare_char.py.
CHARS: Settings = {"learning_rate": 1e-3, "min_lr": 1e-4, "beta2": 0.99, "warmup_iters": 100}
CPU_RECIPE: Settings = {"n_layer": 4, "n_head": 4, "n_embd": 128, "block_size": 64, "batch_size": 12}
GPU_RECIPE: Settings = {"n_layer": 6, "n_head": 6, "n_embd": 384, "block_size": 256, "batch_size": 64, "dropout": 0.2}

SAME_SIZE: Settings = {"n_layer": 4, "n_head": 2, "n_embd": 128, "n_hidden": 256, "ngram_rows": 2048, "max_iters": 52}
SMALL: Settings = {"n_layer": 6, "n_head": 4, "n_embd": 64, "block_size": 256}
GPT2: Settings = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "batch_size": 2}
MINIATURE: Settings = {"n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 4, "batch_size": 2, "compile": False}
ON_A_CPU: Settings = {"device": "cpu", "gradient_accumulation_steps": 1}
ON_A_GPU: Settings = {"device": "cuda", "dtype": "bfloat16", "compile": True}


def token_files(ids: np.ndarray) -> Path:
    """The corpus as nanoGPT wants it, with the last tenth held out."""
    folder, cut = fresh(), int(0.9 * len(ids))
    ids[:cut].astype(np.uint16).tofile(folder / "train.bin")
    ids[cut:].astype(np.uint16).tofile(folder / "val.bin")
    return folder


def character_files(text: Path) -> Path:
    alphabet, ids = np.unique([ord(char) for char in text.read_text("utf-8")], return_inverse=True)
    folder = token_files(ids)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))
    return folder


def nanogpt(checkout: Any, cold: bool = False, **settings: Any) -> Trial:
    """It is spared every evaluation that a case does not ask for."""
    usual = CHARS | ON_A_CPU | {"dtype": "float32", "eval_interval": 10**6, "eval_iters": 1}
    return run("train.py", *(f"--{pair}" for pair in as_arguments(usual | settings)), cwd=checkout, cold=cold)


def step_seconds(trial: Trial) -> float:
    """nanoGPT's median step. The first, which may compile, is left out."""
    return median(map(float, re.findall(r"iter .* time ([\d.]+)ms", trial.output)[1:])) / 1000


def variants(options: Options, side: partial[Trial]) -> Sides:
    name = "nanoGPT" if options.nanogpt else "Trainer"
    sides: Sides = {name: partial(side, compile=False)}
    if options.try_compiled:
        sides[f"{name}, compiled"] = partial(side, compile=True)
    return sides


def recipe(options: Options) -> None:
    """Whole processes with cold caches. Each round of ours has a new seed."""
    data = character_files(options.text)

    def peer(**settings: Any) -> Trial:
        out_dir = fresh()
        settings |= {"max_iters": 2000, "lr_decay_iters": 2000, "eval_interval": 2000, "log_interval": 50}
        trial = nanogpt(options.nanogpt, cold=True, dataset=data, out_dir=out_dir, **CPU_RECIPE, **settings)
        trial.notes = job("nanogpt_loss", checkout=options.nanogpt, out_dir=out_dir, data=data).notes
        return trial

    def ours(name: str, seeds: Any, **settings: Any) -> Trial:
        trial, metrics = train(name, cold=True, train=options.text, seed=next(seeds), **settings)
        trial.notes["loss"] = metrics[-1]["val/loss"]
        return trial

    sides: Sides = {
        "fast.yaml": partial(ours, "fast", itertools.count(1)),
        "fast.yaml at 0.8M parameters": partial(ours, "fast", itertools.count(1), **SAME_SIZE),
        "laptop.yaml": partial(ours, "laptop", itertools.count(1), eval_interval=10**6, eval_at_start=False),
    }
    title = f"The CPU recipe on {options.text.name}; the loss is on the last tenth"
    compare(title, "seconds", options.repeats, sides, variants(options, partial(peer)))


def our_speed(options: Options, **settings: Any) -> Trial:
    """Seconds per token in the median step after the first."""
    trial, metrics = train("gpt2", train=options.text, **ON_A_CPU | TIMED | settings)
    trial.seconds = median(1 / row["tokens_per_s"] for row in metrics[1:])
    trial.notes["mfu"] = median(row["mfu"] for row in metrics[1:])
    return trial


def peer_speed(options: Options, **settings: Any) -> Trial:
    ids = prepare("gpt2", train=options.text, block_size=settings["block_size"])
    settings = ON_A_CPU | settings | {"dataset": token_files(ids)}
    with TemporaryDirectory() as out_dir:
        if options.nanogpt:
            settings["max_iters"] -= 1  # it counts from 0
            trial = nanogpt(options.nanogpt, out_dir=out_dir, log_interval=1, **settings)
            trial.seconds = step_seconds(trial)
        else:
            trial = job("trainer", out_dir=out_dir, **settings)
    trial.seconds /= settings["batch_size"] * settings["gradient_accumulation_steps"] * settings["block_size"]
    return trial


def small(options: Options) -> None:
    """At batch 128 the peer's logits would take 20 GB."""
    ours: Sides = {"trainlet, batch 128": partial(our_speed, options, **SMALL, batch_size=128, max_iters=4)}
    peers = variants(options, partial(peer_speed, options, **SMALL, batch_size=8, max_iters=6))
    compare("6 x 64, gpt2 vocabulary, context 256", "tokens/s", options.repeats, ours, peers)


def gpt2(options: Options) -> None:
    side = partial(our_speed, options, **GPT2, max_iters=3, compile=options.try_compiled)
    ours: Sides = {f"trainlet, {dtype}": partial(side, dtype=dtype) for dtype in (native_dtype("cpu"), "float32")}
    peers = variants(options, partial(peer_speed, options, **GPT2, max_iters=3))
    compare("GPT-2 124M, context 1,024, batch 2", "tokens/s", options.repeats, ours, peers)


def gpu_model(options: Options) -> tuple[str, Settings]:
    if options.miniature:
        return "A tiny GPT-2 on the CPU", MINIATURE | ON_A_CPU
    return "GPT-2 124M on a GPU, compiled", GPT2 | ON_A_GPU | {"batch_size": 32, "gradient_accumulation_steps": 4}


def gpu_gpt2(options: Options) -> None:
    title, settings = gpu_model(options)
    ours: Sides = {"trainlet": partial(our_speed, options, **settings, max_iters=12)}
    peers: Sides = {"nanoGPT" if options.nanogpt else "Trainer": partial(peer_speed, options, **settings, max_iters=12)}
    compare(title, "tokens/s", options.repeats, ours, peers)


def gpu_profile(options: Options) -> None:
    title, settings = gpu_model(options)
    settings |= TIMED | {"train": options.text, "out_dir": fresh(), "max_iters": 6, "sample_tokens": 0}
    say(f"\n{title}, and where step 6 went\n{job('profile', **settings).output}")


def gpu_recipe(options: Options) -> None:
    """Training time, without start-up, compiling or evaluation, until the peer's best validation loss."""
    data, target = character_files(options.text), math.inf

    def peer() -> Trial:
        nonlocal target
        # Its loss is best near step 2,000 and then rises, so the second half of its schedule is left out.
        schedule: Settings = {"max_iters": 2500, "lr_decay_iters": 5000, "eval_interval": 250, "eval_iters": 50}
        trial = nanogpt(options.nanogpt, dataset=data, out_dir=fresh(), **GPU_RECIPE | ON_A_GPU | schedule)
        evaluations = re.findall(r"step (\d+):.* val loss ([\d.]+)", trial.output)
        target, step = min((float(loss), int(step)) for step, loss in evaluations)
        trial.seconds = step * step_seconds(trial)
        trial.notes["loss"] = target
        return trial

    def ours() -> Trial:
        """A ratio of 0 means that it never got there."""
        settings: Settings = GPU_RECIPE | ON_A_GPU | {"n_layer": 4, "n_head": 4, "n_embd": 256, "dropout": 0.1}
        settings |= {"max_iters": 400, "eval_interval": 25, "eval_at_start": False, "log_interval": 1}
        trial, metrics = train("laptop", train=options.text, **settings)
        losses = {row["tokens"]: row["val/loss"] for row in metrics if "val/loss" in row}
        tokens = min((tokens for tokens, loss in losses.items() if loss <= target), default=math.inf)
        trial.seconds = tokens / median(row["tokens_per_s"] for row in metrics if "lr" in row)
        trial.notes["loss"] = min(losses.values())
        return trial

    title = "The GPU recipe: time to the peer's best loss"
    compare(title, "seconds", options.repeats, {"trainlet": ours}, {"nanoGPT": peer})
