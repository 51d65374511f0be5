"""Run trainlet and a peer in turn, on the same data and threads, and print how they compare.

    python -m tools.bench nanogpt=CHECKOUT text=tinyshakespeare.txt pairs=preferences.json
    python -m tools.bench nanochat=CHECKOUT text=CORPUS val=FILE depth=2
    python -m tools.bench cases=small,tokenize          without a checkout, the peer is transformers' Trainer

The cases are recipe, small, gpt2, sample, decoding, tokenize, sft, dpo, grpo and nanochat, and for a GPU gpu-gpt2,
gpu-profile and gpu-recipe. A peer with several settings runs once in each, and then again in its best.
"""

import os
import tempfile
from unittest.mock import patch

from data.files import cache_folder, default_corpus
from options import parse_options
from tools.bench import cases, nanochat_race
from tools.bench.race import Options, native_dtype
from utils import UserError, pick_device, run_command, say


def runnable(options: Options) -> dict:
    """The cases whose inputs are given."""
    found: dict = {"small": cases.small, "gpt2": cases.gpt2, "tokenize": cases.tokenize, "grpo": cases.grpo}
    found |= {
        "sample": cases.sample,
        "decoding": lambda options: cases.sample(options, 1023),
    }  # which fills its context
    found |= {"gpu-gpt2": cases.gpu_gpt2, "gpu-profile": cases.gpu_profile}
    if options.pairs:
        found |= {"sft": cases.sft, "dpo": cases.dpo}
    if options.nanogpt:
        found |= {"recipe": cases.recipe, "gpu-recipe": cases.gpu_recipe}
    if options.nanochat:
        found["nanochat"] = nanochat_race.race
    return found


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    options.text = options.text or default_corpus(cache_folder(None))
    known = runnable(options)
    names = options.cases or (["nanochat"] if options.nanochat else [name for name in known if "gpu" not in name])
    if not known.keys() >= set(names):
        raise UserError(f"the cases are {', '.join(known)}; the others need pairs=, nanogpt= or nanochat=")
    # With several GPUs in sight, transformers would spread over all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = pick_device("cuda" if any("gpu" in name for name in names) else options.device).type
    peer = "nanoGPT" if options.nanogpt else "transformers' Trainer"
    say(f"{device}, {native_dtype(device)}; where a table says `peer`, that is {peer}")
    with tempfile.TemporaryDirectory() as scratch, patch("tempfile.tempdir", scratch):
        for name in names:
            known[name](options)


if __name__ == "__main__":
    run_command(main)
