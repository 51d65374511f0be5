"""The benchmark's keys."""

from pathlib import Path
from typing import Literal

from options import key
from trainer_config import Names, Section


class Options(Section):
    """The keys of this command."""

    cases: Names = key([], "what to measure; none: nanochat if that is given, else every other case for a CPU")
    device: Literal["cpu", "cuda"] = key("cpu", "for nanochat, decoding, sft, dpo and grpo")
    miniature: bool = key(False, "run gpu-gpt2 and gpu-profile on a tiny model on the CPU, to test the benchmark")
    nanogpt: Path | None = key(None, "a checkout of nanoGPT; null: no recipe cases, and Trainer is the peer")
    nanochat: Path | None = key(None, "a checkout of nanochat")
    depth: int = key(2, "the size of both sides of the race against nanochat", ge=1)
    steps: int | None = key(None, "nanochat's steps; null: 200 x (depth + 1)", ge=1)
    val: Path | None = key(None, "what that race is judged on; null: the corpus's last hundredth")
    text: Path = key(None, "the corpus; unless given, Python's own documentation")
    pairs: Path | None = key(None, "for sft and dpo, a JSON list of instruction, input, chosen and rejected")
    repeats: int = key(3, "runs of each side", ge=1)
    try_compiled: bool = key(True, "on a CPU, also try the peer compiled, and compile our GPT-2")
