"""The `scale` case: launches at a usual size of input and at ten times that, to show what grows faster than it."""

import json
import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.race import Race, Sides, Trial
from data.files import cache_folder, default_corpus
from utils import HOME

TINY = "n_layer=4 n_head=1 n_embd=16 n_hidden=16 batch_size=2 eval_tokens=1 sample_tokens=0 device=cpu max_iters=1"


class Scale:
    """Each method makes an input of size `n` in `folder`, and returns the arguments of the launch to be timed."""

    def __init__(self, race: Race) -> None:
        self.race, self.words = race, default_corpus(cache_folder(None)).read_text("utf-8").split()

    def launch(self, folder: Path, arguments: list[str], cold: bool = False) -> Trial:
        usual = [str(HOME / "config.yaml"), *TINY.split(), "plot=false"] if "init_from=resume" not in arguments else []
        return self.race.run([str(HOME / "train.py"), *usual, *arguments], folder, cold)

    def experts(self, folder: Path, n: int) -> list[str]:
        self.launch(folder, [f"n_expert={n}", f"experts_per_token={n}"])  # so that each has optimiser state
        return ["init_from=resume"]

    def unspaced(self, folder: Path, n: int) -> list[str]:
        (folder / "dna.txt").write_text("".join(random.Random(0).choices("ACGT", k=n)))
        return ["train=dna.txt", "tokenizer=bpe", "bpe_vocab_size=1024", "dry_run=true"]

    def conversations(self, folder: Path, rows: int, turns: int) -> list[str]:
        rng = random.Random(0)
        with (folder / "chat.jsonl").open("w") as file:
            for _ in range(rows):
                texts = [" ".join(rng.choices(self.words, k=12)) for _ in range(2 * turns)]
                messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
                file.write(json.dumps({"messages": messages}) + "\n")
        return ["objective=sft", "train=chat.jsonl", "tokenizer=gpt2", "block_size=256", "dry_run=true"]

    def turns(self, folder: Path, n: int) -> list[str]:
        return [*self.conversations(folder, 2, n), "tokenizer=byte"]

    def rows(self, folder: Path, n: int) -> list[str]:
        arguments = [*self.conversations(folder, n, 1), "cache_dir=cache"]
        self.launch(folder, arguments)
        return arguments

    def shards(self, folder: Path, n: int) -> list[str]:
        (folder / "a.txt").write_text(" ".join(self.words[:2000]), "utf-8")
        self.launch(folder, ["train=a.txt", "tokenizer=gpt2", "cache_dir=cache", "dry_run=true"])
        (made,) = folder.glob("cache/*.tokens")
        for index in range(n):
            for suffix in (".tokens", ".json"):
                os.link(made.with_suffix(suffix), folder / f"{index:05d}{suffix}")
        return ["train=*.tokens", "dry_run=true"]

    def metrics(self, folder: Path, n: int) -> list[str]:
        self.launch(folder, [])
        path = folder / "runs/default/metrics.jsonl"
        line = path.read_text().splitlines(keepends=True)[-1]
        with path.open("w") as file:
            file.writelines(line for _ in range(n))
        return ["init_from=resume", "plot=true"]

    def run(self) -> None:
        cases: list[tuple[str, Callable[[Path, int], list[str]], int, bool]] = [
            ("A resume, by experts in each of 4 blocks", self.experts, 32, False),
            ("Training a BPE, by characters without a space", self.unspaced, 200_000, True),
            ("Two conversations, by turns", self.turns, 500, True),
            ("A launch on cached SFT data, by rows", self.rows, 20_000, False),
            ("A launch on .tokens files, by shards", self.shards, 200, False),
            ("A resume and its plot, by lines of metrics.jsonl", self.metrics, 100_000, False),
        ]
        for title, make, usual, cold in cases:
            sides: list[Sides] = []
            for n in (usual, 10 * usual):
                folder = self.race.fresh()
                sides.append({f"{n:,}": partial(self.launch, folder, make(folder, n), cold)})
            self.race.compare(f"{title}; the ratio is the growth", "seconds", *sides)
