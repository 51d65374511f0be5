"""The text that a finished run prints."""

import numpy as np

from engine.compiling import eagerly
from engine.hardware import autocast
from engine.writing import stream_text
from objectives.base import Objective
from utils import rank, say, warn


def show_sample(objective: Objective) -> None:
    """The run is saved by now, and does not fail for the sake of this."""
    cfg, arch = objective.config.training, objective.arch
    if rank() or not cfg.sample_tokens or arch.reward_head or arch.vision or objective.config.parallel.sharded:
        return
    try:
        say(f"---- sample\n{write_sample(objective)}\n----")
    except Exception as error:
        warn(f"the closing sample failed ({type(error).__name__}: {str(error)[:200]})")


def write_sample(objective: Objective) -> str:
    """Continue the start of the validation data, or answer its first prompt."""
    cfg, tokenizer = objective.config.training, objective.tokenizer
    row = next(iter((objective.data.val or objective.data.train).values())).get(0, 0)
    if isinstance(row, np.ndarray):
        prompt = row[:8].tolist()
    else:
        example = row[0][0]
        first_target = int(example.weights.argmax())
        prompt = example.ids[: first_target or None].tolist()
    model = objective.model.eval()
    with autocast(objective.device, objective.dtype), eagerly():
        text = "".join(stream_text(model, tokenizer, prompt, cfg.sample_tokens, cfg.seed, temperature=0.8))
    return tokenizer.decode(prompt) + text
