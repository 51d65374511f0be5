"""The cases that fine-tune SmolLM2-135M with LoRA, against trl. Both sides pass once over the same rows."""

import json
from functools import partial
from typing import Any

from tools.bench.options import Options
from tools.bench.race import TIMED, Sides, Trial, compare, fresh, job, train

MODEL = "HuggingFaceTB/SmolLM2-135M"
END_OF_TEXT = 0  # its id
Rows = list[dict[str, str]]


def read_pairs(options: Options) -> Rows:
    """Without a file of pairs, each three lines of the corpus make one."""
    if not options.pairs:
        lines = [line.strip() for line in options.text.read_text("utf-8").splitlines() if line.strip()]
        triples = zip(lines[0::3], lines[1::3], lines[2::3], strict=False)
        return [{"prompt": prompt + "\n", "chosen": good, "rejected": bad} for prompt, good, bad in triples]
    pairs = []
    for row in json.loads(options.pairs.read_bytes()):
        prompt = f"{row['instruction']}\n\n{row.get('input', '')}".strip()
        pairs.append({"prompt": prompt + "\n", "chosen": row["chosen"], "rejected": row["rejected"]})
    return pairs


def against_trl(options: Options, recipe: str, rows: Rows, tries: dict, **settings: Any) -> None:
    """`tries` are trl's settings, of which the best counts. The first two steps warm up."""
    file = fresh() / "rows.json"
    file.write_text(json.dumps(rows))
    settings |= TIMED | {"train": file, "val": file, "init_from": MODEL, "device": options.device}

    def ours() -> Trial:
        trial, metrics = train(recipe, chat_template="none", lora_rank=8, **settings)
        trial.seconds = (metrics[-1]["seconds"] - metrics[1]["seconds"]) / (len(metrics) - 2)
        return trial

    side = partial(job, "trl", method=recipe.upper(), ours=settings, out_dir=fresh())
    peers: Sides = {name: partial(side, **theirs) for name, theirs in tries.items()}
    title = f"{recipe.upper()} of SmolLM2-135M with LoRA, batch {settings['batch_size']}"
    compare(title, "steps/s", options.repeats, {"trainlet": ours}, peers)


def sft(options: Options) -> None:
    """trl groups rows by length. Its packing needs flash attention to keep them apart, which a CPU lacks."""
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in read_pairs(options)[:160]]
    grouped = {"max_length": 256, "train_sampling_strategy": "group_by_length"}
    eager = grouped | {"attention": "eager"}
    tries = {"trl": grouped, "trl, eager": eager, "trl, eager, plain loss": eager | {"loss_type": "nll"}}
    against_trl(options, "sft", rows, tries, max_iters=10, batch_size=16)


def dpo(options: Options) -> None:
    tries = {"trl": {"max_length": 256}, "trl, eager": {"max_length": 256, "attention": "eager"}}
    against_trl(options, "dpo", read_pairs(options)[:80], tries, max_iters=10, batch_size=8)


def grpo(options: Options) -> None:
    """Two prompts of 80 words, and for each eight answers of 64 tokens: neither side may end one early."""
    words = options.text.read_text("utf-8").split()
    rows = [{"prompt": " ".join(words[start : start + 80])} for start in range(0, 640, 80)]
    endless = {"suppress_tokens": [END_OF_TEXT]}
    theirs = {"num_generations": 8, "max_completion_length": 64, "beta": 0.0, "generation_kwargs": endless}
    ours = {"group_size": 8, "max_new_tokens": 64, "kl_weight": 0.0, "reward_fn": "tools/bench/reward.py:letters"}
    ours |= {"max_iters": 4, "batch_size": 16, "block_size": 512, "learning_rate": 1e-4}
    against_trl(options, "grpo", rows, {"trl": theirs}, **ours | endless)
