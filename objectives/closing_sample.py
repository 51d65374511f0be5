"""The text that a finished run prints."""

import numpy as np

from engine.compiling import eagerly
from engine.hardware import autocast
from engine.writing import stream_text
from objectives.base import Objective
from utils import rank, say


def show_sample(objective: Objective) -> None:
    """Continue the start of the validation data, or answer its first prompt."""
    cfg, arch, tokenizer = objective.config.training, objective.arch, objective.tokenizer
    if rank() or not cfg.sample_tokens or arch.reward_head or arch.vision or objective.config.parallel.sharded:
        return
    row = next(iter(objective.data.val.values())).get(0, 0)
    if isinstance(row, np.ndarray):
        prompt = row[:8].tolist()
    else:
        example = row[0][0]
        first_target = int(example.weights.argmax())
        prompt = example.ids[: first_target or None].tolist()
    model = objective.model.eval()
    with autocast(objective.device, objective.dtype), eagerly():
        text = "".join(stream_text(model, tokenizer, prompt, cfg.sample_tokens, cfg.seed, temperature=0.8))
    say(f"---- sample\n{tokenizer.decode(prompt)}{text}\n----")
