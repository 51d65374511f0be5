"""Run trainlet and a peer in turn, on the same data and threads, and print how they compare.

    python -m tools.bench nanogpt=CHECKOUT text=tinyshakespeare.txt pairs=preferences.json
    python -m tools.bench nanochat=CHECKOUT text=CORPUS val=FILE depth=2
    python -m tools.bench cases=small,tokenize          without a checkout, the peer is transformers' Trainer

A peer with several settings (eager and compiled, say) runs once in each, and then again in its best.
"""

import itertools
import math
import pickle
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from bench.dial_runs import DialRuns
from bench.ideas import take_ideas_away
from bench.nanochat_race import NanochatRace
from bench.parts import PARTS, Parts
from bench.peers import NATIVE
from bench.race import Race, Sides, Trial, draw_race
from bench.scale import Scale
from bench.switches import PROFILED
from bench.tuning import TUNING, Tuning
from data.files import cache_folder, default_corpus
from data.tokenizer import load_tokenizer
from engine.options import parse_options
from trainer_config import Names, Section, key
from utils import UserError, say

CPU_CASES = ["recipe", "small", "gpt2", "sample", "decoding", "tokenize", "overhead", *TUNING, *PARTS, "scale"]
DIAL_CASES = ["nanochat", "ideas"]
GPU_CASES = ["gpu-gpt2", "gpu-profile", "gpu-recipe"]
# nanoGPT's settings, from its README and config/train_shakespeare_char.py.
CHARS = {"learning_rate": 1e-3, "min_lr": 1e-4, "beta2": 0.99, "warmup_iters": 100, "gradient_accumulation_steps": 1}
CPU_RECIPE = CHARS | {
    "n_layer": 4,
    "n_head": 4,
    "n_embd": 128,
    "block_size": 64,
    "batch_size": 12,
    "max_iters": 2000,
    "dropout": 0.0,
}
GPU_RECIPE = CHARS | {
    "n_layer": 6,
    "n_head": 6,
    "n_embd": 384,
    "block_size": 256,
    "batch_size": 64,
    "max_iters": 5000,
    "dropout": 0.2,
}
SAME_SIZE = {"n_layer": 4, "n_head": 2, "n_embd": 128, "n_hidden": 256, "ngram_rows": 2048, "max_iters": 52}
SMALL = {"n_layer": 6, "n_head": 4, "n_embd": 64, "block_size": 256}
GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024}
ON_A_GPU = {"device": "cuda", "dtype": "bfloat16", "compile": True, "batch_size": 32, "gradient_accumulation_steps": 4}
MINIATURE = {"n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 4, "batch_size": 2, "compile": False}


class Options(Section):
    """The keys of this command."""

    cases: Names = key(CPU_CASES, "what to measure; also ideas, gpu-gpt2, gpu-profile and gpu-recipe")
    device: Literal["cpu", "cuda"] = key("cpu", f"for {', '.join([*DIAL_CASES, 'decoding', *TUNING, *PARTS])}")
    miniature: bool = key(False, "run gpu-gpt2 and gpu-profile on a tiny model on the CPU, to test the benchmark")
    nanogpt: str | None = key(None, "a checkout of nanoGPT; null: transformers' Trainer is the peer")
    nanochat: str | None = key(None, "a checkout of nanochat; unless `cases` is given, only its race is run")
    depth: int = key(2, "the size of both sides of that race, and of the ideas case", ge=1)
    steps: int | None = key(None, "nanochat's steps; null: 200 x (depth + 1), and for ideas 100 x depth", ge=1)
    val: str | None = key(None, "what those two are judged on; null: the corpus's last hundredth")
    text: str | None = key(None, "the corpus; null: Python's own documentation")
    pairs: str | None = key(None, "preference pairs for sft and dpo; null: made from the corpus")
    repeats: int = key(3, "runs of each side", ge=1)
    try_compiled: bool = key(True, "on a CPU, also try the peer compiled, and compile our GPT-2")
    plot: str | None = key(None, "where to draw the recipe case's loss against time")


class Bench(Race):
    """The cases: each method runs trainlet beside a peer, and prints the comparison."""

    def __init__(self, options: Options, scratch: Path) -> None:
        text = Path(options.text or default_corpus(cache_folder(None))).resolve()
        super().__init__(options.repeats, scratch, text, options.device)
        self.options = options
        self.checkout = options.nanogpt and str(Path(options.nanogpt).resolve())
        self.peer_name = "nanoGPT" if self.checkout else "Trainer"

    def peer(self, settings: dict[str, Any], cold: bool = False) -> Trial:
        """It is spared every evaluation that a case does not need."""
        steps = settings["max_iters"]
        settings = {
            "eval_interval": steps,
            "eval_iters": 1,
            "lr_decay_iters": steps,
            "device": "cpu",
            "dtype": "float32" if self.checkout else NATIVE,
        } | settings
        if not self.checkout:
            return self.job("trainer", **settings)
        return self.run(
            ["train.py", *(f"--{key}={value}" for key, value in settings.items() if key != "vocab_size")],
            self.checkout,
            cold,
        )

    def token_files(self, tokenizer: str) -> dict[str, Any]:
        """The corpus as nanoGPT wants it, made outside the peer's time."""
        folder, text = self.fresh(), self.text.read_text("utf-8")
        if tokenizer == "char":
            alphabet, ids = np.unique(np.array(list(map(ord, text))), return_inverse=True)
            (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))
        else:
            ids = load_tokenizer("gpt2", cache_folder(None)).encode(text)
        for name, part in zip(("train", "val"), np.split(ids, [int(0.9 * len(ids))]), strict=True):
            part.astype(np.uint16).tofile(folder / f"{name}.bin")
        return {"dataset": str(folder), "vocab_size": len(alphabet) if tokenizer == "char" else 50257}

    def variants(self, side: Callable[..., Trial], **settings: Any) -> Sides:
        modes = [False, True] if self.options.try_compiled else [False]
        return {self.peer_name + ", compiled" * mode: partial(side, compile=mode, **settings) for mode in modes}

    def recipe(self) -> None:
        """Whole processes with cold caches. Each round of ours has a new seed."""
        data = self.token_files("char")

        def peer(**settings: Any) -> Trial:
            out, val = str(self.fresh()), f"{data['dataset']}/val.bin"
            trial = self.peer(CPU_RECIPE | data | settings | {"out_dir": out, "log_interval": 50}, cold=True)
            where = {"checkout": self.checkout} if self.checkout else {}
            trial.note = self.job(
                "nanogpt_loss" if self.checkout else "trainer_loss", out_dir=out, val=val, **where
            ).note
            return trial

        def ours(recipe: str, seeds: Any, **settings: Any) -> Trial:
            trial, metrics = self.ours(recipe, cold=True, seed=next(seeds), **settings)
            trial.note = {"loss": metrics[-1]["val/loss"]}
            return trial

        sides: Sides = {
            "fast.yaml": partial(ours, "configs/fast.yaml", itertools.count(1)),
            "fast.yaml at 0.8M parameters": partial(ours, "configs/fast.yaml", itertools.count(1), **SAME_SIZE),
            "laptop.yaml": partial(
                ours, "configs/laptop.yaml", itertools.count(1), eval_interval=10**6, eval_at_start=False
            ),
        }
        trials = self.compare(
            f"The CPU recipe on {self.text.name}; the loss is on the last tenth", "seconds", sides, self.variants(peer)
        )
        if self.options.plot:
            draw_race({name: runs[0] for name, runs in trials.items()}, self.options.plot)

    def throughput(
        self, title: str, shape: dict[str, int], steps: int, ours: dict[str, dict[str, Any]], peers: Sides
    ) -> None:
        """The same GPT-2 model and AdamW on both sides. The first step, which may compile, is left out."""

        def mine(**settings: Any) -> Trial:
            settings = {"gradient_accumulation_steps": 1, "eval_tokens": 1, "eval_at_start": False} | shape | settings
            trial, metrics = self.ours("configs/gpt2.yaml", max_iters=steps, log_interval=1, **settings)
            trial.seconds = statistics.median(1 / row["tokens_per_s"] for row in metrics[1:])
            trial.note = {"mfu": statistics.median(row["mfu"] for row in metrics[1:])}
            return trial

        self.compare(title, "tokens/s", {name: partial(mine, **settings) for name, settings in ours.items()}, peers)

    def peer_speed(self, **settings: Any) -> Trial:
        settings = (
            CHARS | self.token_files("gpt2") | {"dropout": 0.0, "log_interval": 1, "eval_interval": 10**6} | settings
        )
        with tempfile.TemporaryDirectory(dir=self.scratch) as out:
            trial = self.peer(settings | {"out_dir": out})
        tokens = settings["batch_size"] * settings["gradient_accumulation_steps"] * settings["block_size"]
        trial.seconds = statistics.median(ms for _, ms in trial.find(r"^iter .* time ([\d.]+)ms")[1:]) / 1000 / tokens
        return trial

    def small(self) -> None:
        peers = self.variants(self.peer_speed, **SMALL, batch_size=8, max_iters=5)  # at 128 its logits take 20 GB
        self.throughput(
            "6 x 64, gpt2 vocabulary, context 256", SMALL, 4, {"trainlet, batch 128": {"batch_size": 128}}, peers
        )

    def gpt2(self) -> None:
        sides = {
            f"trainlet, {dtype}": {"dtype": dtype, "batch_size": 2, "compile": self.options.try_compiled}
            for dtype in dict.fromkeys([NATIVE, "float32"])
        }
        self.throughput(
            "GPT-2 124M, context 1,024, batch 2",
            GPT2,
            3,
            sides,
            self.variants(self.peer_speed, **GPT2, batch_size=2, max_iters=2 + (not self.checkout)),
        )

    @property
    def gpt2_on_a_gpu(self) -> dict[str, Any]:
        return MINIATURE if self.options.miniature else GPT2 | ON_A_GPU

    @property
    def gpu_title(self) -> str:
        return "A tiny GPT-2 on the CPU" if self.options.miniature else "GPT-2 124M on a GPU, compiled"

    def gpu_gpt2(self) -> None:
        peers: Sides = {self.peer_name: partial(self.peer_speed, **self.gpt2_on_a_gpu, max_iters=12)}
        self.throughput(self.gpu_title, {}, 12, {"trainlet": self.gpt2_on_a_gpu}, peers)

    def gpu_profile(self) -> None:
        settings: dict[str, Any] = self.gpt2_on_a_gpu | {"max_iters": 6, "eval_tokens": 1, "eval_at_start": False}
        trial, metrics = self.ours("configs/gpt2.yaml", switch="profile", log_interval=1, **settings)
        speed = f"{metrics[3]['tokens_per_s']:,.0f} tokens/s, mfu {metrics[3]['mfu']:.3f}"
        say(f"\n{self.gpu_title}: step 4 made {speed}. Step 6 went into:")
        say("".join(line.removeprefix(PROFILED) for _, line in trial.lines if line.startswith(PROFILED)))

    def gpu_recipe(self) -> None:
        """Training time, without start-up, compiling or evaluation, until the peer's best validation loss."""
        data, best = self.token_files("char"), [math.inf]
        both: dict[str, Any] = {"device": "cuda", "dtype": "bfloat16", "compile": True, "log_interval": 1}

        def peer() -> Trial:
            # Its loss is best near step 2,000 and then rises, so the second half of its schedule is left out.
            course = {"max_iters": 2500, "lr_decay_iters": 5000, "eval_interval": 250, "eval_iters": 50}
            trial = self.peer(GPU_RECIPE | data | both | course | {"out_dir": str(self.fresh())})
            _, step, best[0] = min(trial.find(r"^step (\d+):.* val loss ([\d.]+)"), key=lambda found: found[2])
            trial.seconds = step * statistics.median(ms for _, ms in trial.find(r"^iter .* time ([\d.]+)ms")) / 1000
            trial.note = {"loss": best[0]}
            return trial

        def ours() -> Trial:
            """A ratio of 0 means that it never got there."""
            shape: dict[str, Any] = {"n_layer": 4, "n_head": 4, "n_embd": 256, "block_size": 256, "batch_size": 64}
            trial, rows = self.ours(
                "configs/laptop.yaml", **both, **shape, dropout=0.1, max_iters=400, eval_interval=25
            )
            step = min((row["iter"] for row in rows if row.get("val/loss", math.inf) <= best[0]), default=math.inf)
            trial.seconds = step * 64 * 256 / statistics.median(row["tokens_per_s"] for row in rows if "lr" in row)
            trial.note = {"loss": min(row.get("val/loss", math.inf) for row in rows)}
            return trial

        self.compare(
            "The GPU recipe: time to the peer's best loss", "seconds", {"trainlet": ours}, {self.peer_name: peer}
        )

    def sample(self) -> None:
        job = partial(self.job, "sample", tokens=256)
        ours: Sides = {"trainlet": partial(job, side="ours", dtype=NATIVE)}
        stock: Sides = {
            f"transformers, {dtype}": partial(job, side="transformers", dtype=dtype) for dtype in {"float32", NATIVE}
        }
        self.compare("256 tokens from GPT-2 124M", "seconds", ours, stock)
        if self.checkout:
            self.compare(
                "256 tokens from GPT-2 124M",
                "seconds",
                ours,
                {"nanoGPT": partial(job, side="nanogpt", checkout=self.checkout)},
            )

    def decoding(self) -> None:
        """All of GPT-2's context, where the cache matters most."""
        dtypes = {"float32", NATIVE} if self.device == "cpu" else {"bfloat16"}
        job = partial(self.job, "sample", tokens=1023, device=self.device)
        ours: Sides = {"trainlet": partial(job, side="ours", dtype=min(dtypes))}
        stock: Sides = {f"transformers, {dtype}": partial(job, side="transformers", dtype=dtype) for dtype in dtypes}
        self.compare("1,024 tokens from GPT-2 124M", "seconds", ours, stock)

    def tokenize(self) -> None:
        file, text = self.fresh() / "100MB.txt", self.text.read_bytes()
        file.write_bytes(text * (10**8 // len(text) + 1))

        def side(name: str) -> Trial:
            return self.job("tokenize", side=name, file=file, cache=self.fresh())

        self.compare(
            "Tokenizing 100 MB",
            "seconds",
            {"trainlet": partial(side, "ours")},
            {"bare tiktoken": partial(side, "bare")},
        )

    def overhead(self) -> None:
        say("\nLoop overhead: data, logging and bookkeeping as a share of training time")
        for recipe in ("config.yaml", "configs/fast.yaml"):
            arguments = [recipe, f"train={self.text}", "max_iters=100", "device=cpu", "plot=false", "sample_tokens=0"]
            shares = sorted(
                self.job("overhead", arguments=arguments, out_dir=self.fresh()).note["share"]
                for _ in range(self.options.repeats)
            )
            say(f"  {recipe:<32}{statistics.median(shares):>12.1%}  ({shares[0]:.1%} to {shares[-1]:.1%})")


def runner(case: str, bench: Bench) -> Callable[[], None]:
    given = bench.options
    if case == "ideas":
        return partial(take_ideas_away, DialRuns(bench, given.val, given.depth), given.steps or 100 * given.depth)
    if case == "nanochat":
        steps = given.steps or 200 * (given.depth + 1)
        return NanochatRace(DialRuns(bench, given.val, given.depth), str(given.nanochat), steps, given.try_compiled).run
    if case == "scale":
        return Scale(bench).run
    if case in PARTS:
        return getattr(Parts(bench), case)
    if case in TUNING:
        return getattr(Tuning(bench, bench.options.pairs), case)
    return getattr(bench, case.replace("-", "_"))


def check_options(options: Options) -> None:
    known = CPU_CASES + GPU_CASES + DIAL_CASES
    if unknown := set(options.cases) - set(known):
        raise UserError(f"there is no case {min(unknown)}; choose from {', '.join(known)}")
    if "nanochat" in options.cases and not Path(options.nanochat or "", "nanochat/gpt.py").exists():
        raise UserError("the nanochat case needs a checkout of it; set nanochat to the folder with nanochat/gpt.py")
    if options.nanochat and "nanochat" not in options.cases:
        raise UserError("nanochat does nothing without the nanochat case; add that, or drop it")
    if set(options.cases).isdisjoint(DIAL_CASES) and (idle := options.model_fields_set & {"depth", "steps", "val"}):
        raise UserError(f"{min(idle)} does nothing without the nanochat or the ideas case; add one, or drop it")
    if options.nanogpt and not Path(options.nanogpt, "configurator.py").exists():
        raise UserError(f"nanogpt={options.nanogpt} is no checkout of nanoGPT; give the folder with its train.py")
    for name, file in (("text", options.text), ("val", options.val), ("pairs", options.pairs)):
        if file and not Path(file).exists():
            raise UserError(f"{name}={file} does not exist; name one, or drop it")
    needs_gpu = options.device == "cuda" or (set(options.cases) & set(GPU_CASES) and not options.miniature)
    if needs_gpu and not torch.cuda.is_available():
        raise UserError("device=cuda and the gpu cases need a CUDA device, and torch finds none")


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    if options.nanochat and "cases" not in options.model_fields_set:
        options.cases = ["nanochat"]
    check_options(options)
    say(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {NATIVE} on the CPU")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            runner(case, Bench(options, Path(scratch)))()
