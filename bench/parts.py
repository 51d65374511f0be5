"""The cases that time one part of a step: the same run with its fast path, and with the plain one."""

import json
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.race import Race, Trial

PARTS = ["documents", "experts", "muon", "zero1", "compiled"]
QUIET = {"tokenizer": "byte", "dropout": 0.0, "log_interval": 1, "eval_tokens": 1, "eval_at_start": False}


class Parts:
    """Each method is a case. The models are small on a CPU, and of GPT-2's width on a GPU."""

    def __init__(self, race: Race) -> None:
        self.race, self.on_gpu = race, race.device == "cuda"
        width = 768 if self.on_gpu else 256
        self.shape = {"arch": "llama", "n_layer": 4, "n_head": width // 64, "n_embd": width, "n_hidden": 2 * width}
        self.shape |= {"block_size": 1024 if self.on_gpu else 256, "batch_size": 16 if self.on_gpu else 8}

    def side(self, switch: str = "none", **settings: Any) -> Callable[[], Trial]:
        """Its time is that of a token in the median step, after two steps that may compile."""
        usual = {"device": self.race.device, "compile": self.on_gpu, "gradient_accumulation_steps": 1, "max_iters": 8}
        given: dict[str, Any] = QUIET | self.shape | usual | settings

        def measure() -> Trial:
            trial, metrics = self.race.ours("config.yaml", switch=switch, **given)
            trial.seconds = statistics.median(1 / row["tokens_per_s"] for row in metrics[2:] if "lr" in row)
            trial.note = trial.result()
            return trial

        return measure

    def documents(self) -> None:
        """Their lengths are log-uniform from 100 to 10,000 tokens."""
        text, rng, file = self.race.text.read_text("utf-8"), random.Random(0), self.race.fresh() / "documents.jsonl"
        with file.open("w") as rows:
            for _ in range(300):
                start, length = rng.randrange(len(text)), int(10 ** rng.uniform(2, 4))
                rows.write(json.dumps({"text": text[start : start + length]}) + "\n")
        for context in (2560, 10240):
            side = partial(self.side, train=file, block_size=context, batch_size=1, max_iters=6)
            masked = {
                "documents apart": side(mask_documents=True),
                "by a mask": side("dense_mask", mask_documents=True),
            }
            self.race.compare(f"Packed documents, context {context:,}", "tokens/s", masked, {"unmasked": side()})

    def experts(self) -> None:
        side = partial(self.side, n_expert=8, experts_per_token=2)
        in_turn = side("experts_in_turn", compile=False)
        self.race.compare("8 experts", "tokens/s", {"grouped": side("experts_grouped")}, {"in turn": in_turn})

    def on_ranks(self, **settings: Any) -> Callable[..., Callable[[], Trial]]:
        """Small batches, so that the optimiser is much of a step."""
        ranks = torch.cuda.device_count() if self.on_gpu else 2
        return partial(self.side, ranks=ranks, batch_size=1, gradient_accumulation_steps=ranks, **settings)

    def muon(self) -> None:
        side = self.on_ranks(optimizer="muon")
        plain = {"on every rank": side("muon_on_every_rank")}
        self.race.compare("Muon under DDP", "tokens/s", {"each matrix once": side()}, plain)

    def zero1(self) -> None:
        side = self.on_ranks(strategy="zero1", n_layer=16)
        self.race.compare("ZeRO-1", "tokens/s", {"bucketed": side()}, {"tensor by tensor": side("tensor_by_tensor")})

    def compiled(self) -> None:
        """On a CPU a run does not merge its products unless the switch makes it."""
        side = partial(self.side, compile=True, tokenizer="gpt2")
        ours = {"all, with merged products": side("merged_products")}
        self.race.compare("What is compiled", "tokens/s", ours, {"only the blocks": side("blocks_only")})
