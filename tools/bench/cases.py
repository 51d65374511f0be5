"""Run trainlet and a peer in turn, on the same data and threads, and print how they compare.

    python -m tools.bench nanogpt=CHECKOUT text=tinyshakespeare.txt pairs=preferences.json
    python -m tools.bench nanochat=CHECKOUT text=CORPUS val=FILE depth=2
    python -m tools.bench cases=small,tokenize          without a checkout, the peer is transformers' Trainer

The cases are recipe, small, gpt2, sample, decoding, tokenize, sft, dpo, grpo and nanochat, and for a GPU gpu-gpt2,
gpu-profile and gpu-recipe. A peer with several settings runs once in each, and then again in its best.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from data.files import cache_folder, default_corpus
from options import parse_options
from tools.bench import nanochat_race, pretraining, text, tuning
from tools.bench.options import Options
from tools.bench.race import native_dtype
from utils import UserError, say

CPU_CASES = {
    "small": pretraining.small,
    "gpt2": pretraining.gpt2,
    "sample": text.sample,
    "decoding": text.decoding,
    "tokenize": text.tokenize,
    "sft": tuning.sft,
    "dpo": tuning.dpo,
    "grpo": tuning.grpo,
}
CASES = CPU_CASES | {
    "recipe": pretraining.recipe,
    "nanochat": nanochat_race.race,
    "gpu-gpt2": pretraining.gpu_gpt2,
    "gpu-profile": pretraining.gpu_profile,
    "gpu-recipe": pretraining.gpu_recipe,
}


def check_options(options: Options) -> None:
    """It also makes paths absolute, since the sides run in other folders."""
    for name, value in options:
        if isinstance(value, Path):
            if not value.exists():
                raise UserError(f"{name}={value} does not exist; name one, or drop it")
            setattr(options, name, value.resolve())
    for case in options.cases:
        if case not in CASES:
            raise UserError(f"there is no case {case}; choose from {', '.join(CASES)}")
        if case.endswith("recipe") and not options.nanogpt:
            raise UserError(f"{case} needs a checkout of nanoGPT; set nanogpt=FOLDER")
        if case == "nanochat" and not options.nanochat:
            raise UserError("nanochat needs a checkout of it; set nanochat=FOLDER")
        needs_gpu = options.device == "cuda" or (case.startswith("gpu") and not options.miniature)
        if needs_gpu and not torch.cuda.is_available():
            raise UserError("device=cuda and the gpu cases need a CUDA device, and torch finds none")
    unused = options.model_fields_set & {"nanochat", "depth", "steps", "val"}
    if unused and "nanochat" not in options.cases:
        raise UserError(f"{min(unused)} does nothing without the nanochat case; add that, or drop it")


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    usual = ["recipe", *CPU_CASES] if options.nanogpt else list(CPU_CASES)
    options.cases = options.cases or (["nanochat"] if options.nanochat else usual)
    options.text = options.text or default_corpus(cache_folder(None))
    check_options(options)
    say(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {native_dtype('cpu')} on the CPU")
    with tempfile.TemporaryDirectory() as scratch, patch("tempfile.tempdir", scratch):
        for case in options.cases:
            CASES[case](options)
