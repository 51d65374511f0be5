"""The cases that fine-tune SmolLM2-135M with LoRA. Both sides pass once over the same rows."""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from bench.race import Race, Sides, Trial
from data.readers import Reader
from data.rows import Row, read_pair
from utils import HOME

TUNING = ["sft", "dpo", "grpo", "buckets"]
MODEL = "HuggingFaceTB/SmolLM2-135M"
END_OF_TEXT = 0  # its id


class Tuning:
    """Each method without arguments is a case."""

    def __init__(self, race: Race, pairs: str | None) -> None:
        self.race = race
        if pairs:
            chats = [read_pair(Row(row)) for _, row in Reader().rows(Path(pairs))]
            self.texts = [(good[-2]["content"] + "\n", good[-1]["content"], bad[-1]["content"]) for good, bad in chats]
        else:
            lines = [line.strip() for line in race.text.read_text("utf-8").splitlines() if line.strip()]
            self.texts = [(a + "\n", b, c) for a, b, c in zip(lines[0::3], lines[1::3], lines[2::3], strict=False)]

    def write(self, names: list[str], texts: list[Any]) -> Path:
        file = self.race.fresh() / "rows.jsonl"
        file.write_text("".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in texts))
        return file

    def step_times(self, objective: str, rows: Path, **settings: Any) -> tuple[Trial, list[float]]:
        usual: dict[str, Any] = {
            "init_from": MODEL,
            "chat_template": "none",
            "lora_rank": 8,
            "device": self.race.device,
        }
        quiet: dict[str, Any] = {"log_interval": 1, "eval_tokens": 1, "eval_at_start": False}
        trial, metrics = self.race.ours(f"configs/{objective}.yaml", train=rows, val=rows, **usual | quiet | settings)
        clock = [row["seconds"] for row in metrics if "lr" in row]
        return trial, [later - earlier for earlier, later in zip(clock[1:], clock[2:], strict=False)]

    def against_trl(
        self, objective: str, rows: Path, steps: int, size: int, tries: dict[str, dict[str, Any]], **settings: Any
    ) -> None:
        """`tries` are trl's settings, of which the best counts. The first two steps warm up."""

        def ours(switch: str = "") -> Trial:
            trial, times = self.step_times(objective, rows, switch=switch, max_iters=steps, batch_size=size, **settings)
            trial.seconds = statistics.mean(times)
            return trial

        shared = {"objective": objective, "model": MODEL, "rows": rows, "steps": steps, "batch_size": size}
        job = partial(self.race.job, "trl", out_dir=self.race.fresh(), device=self.race.device, **shared)
        peers: Sides = {name: partial(job, options=options) for name, options in tries.items()}
        title = f"{objective.upper()} of SmolLM2-135M with LoRA, batch {size}"
        sides: Sides = {"trainlet": ours, "on transformers' modules": partial(ours, "transformers_modules")}
        self.race.compare(title, "steps/s", sides, peers)

    def sft(self) -> None:
        """trl groups rows by length. Its packing needs flash attention to keep them apart, which a CPU lacks."""
        grouped = {"max_length": 256, "train_sampling_strategy": "group_by_length"}
        eager = grouped | {"attention": "eager"}
        tries = {"trl": grouped, "trl, eager": eager, "trl, eager, plain loss": eager | {"loss_type": "nll"}}
        self.against_trl("sft", self.write(["prompt", "completion"], self.texts[:160]), 10, 16, tries)

    def dpo(self) -> None:
        tries: dict[str, Any] = {"trl": {"max_length": 256}, "trl, eager": {"max_length": 256, "attention": "eager"}}
        self.against_trl("dpo", self.write(["prompt", "chosen", "rejected"], self.texts[:80]), 10, 8, tries)

    def grpo(self) -> None:
        """Two prompts of 80 words, and for each eight answers of 64 tokens: neither side may end one early."""
        words = self.race.text.read_text("utf-8").split()
        rows = self.write(["prompt"], [[" ".join(words[start : start + 80])] for start in range(0, 640, 80)])
        theirs = {"num_generations": 8, "max_completion_length": 64, "beta": 0.0}
        tries = {"trl": theirs | {"generation_kwargs": {"suppress_tokens": [END_OF_TEXT]}}}
        ours = {"group_size": 8, "max_new_tokens": 64, "kl_weight": 0.0, "suppress_tokens": [END_OF_TEXT]}
        reward = f"{HOME}/bench/reward.py:letters"
        self.against_trl("grpo", rows, 4, 16, tries, block_size=512, learning_rate=1e-4, reward_fn=reward, **ours)

    def buckets(self) -> None:
        """The median step, since the first of each length compiles."""
        rows = self.write(["prompt", "completion"], self.texts[:320])

        def side(compiled: bool) -> Trial:
            trial, times = self.step_times("sft", rows, max_iters=20, batch_size=16, compile=compiled)
            trial.seconds = statistics.median(times)
            return trial

        ours: Sides = {"bucketed and compiled": partial(side, True)}
        self.race.compare("SFT of SmolLM2-135M with LoRA, batch 16", "steps/s", ours, {"eager": partial(side, False)})
