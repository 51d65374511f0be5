"""Noticing that training has gone wrong: a loss that is not finite, a spike in it, or a jump in the learning rate."""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint import State
from trainer_config import TrainingConfig
from utils import UserError, gather, warn

WINDOW = 50  # steps that a loss is compared with
FEWEST = 5  # steps that it takes to tell what is usual


def rate_keys(cfg: TrainingConfig) -> str:
    keys = ["learning_rate"]
    if cfg.optimizer == "muon":
        keys.append("muon_lr")
    if cfg.embedding_lr:
        keys.append("embedding_lr")
    if cfg.table_learns_by_rows:
        keys.append("ngram_lr")
    listed = " and ".join(keys)
    return f"{listed} (lr_multiplier scales them all)" if len(keys) > 2 else listed


def stop_at(step: int, cfg: TrainingConfig) -> UserError:
    return UserError(
        f"the loss or its gradient is not finite at step {step}; nothing from then on was saved: "
        f"go on with init_from=resume and a lower {rate_keys(cfg)}"
    )


def check_steps(unchecked: dict[int, tuple[Tensor, Tensor]], state: State, cfg: TrainingConfig) -> None:
    """Take in each step's part of the loss on this rank, and its gradient's norm, and empty `unchecked`.

    Reading a number makes the host wait for the device, so steps are checked in bunches, and before every save.
    """
    if not unchecked:
        return
    mine = torch.stack([value.float() for pair in unchecked.values() for value in pair]).view(-1, 2).tolist()
    everyone = gather(mine)
    for index, step in enumerate(unchecked):
        loss = sum(values[index][0] for values in everyone)
        norm = sum(values[index][1] for values in everyone)
        if not math.isfinite(loss) or (not math.isfinite(norm) and cfg.dtype != "float16"):  # whose scaler skips those
            raise stop_at(step, cfg)
        watch_for_spike(step, loss, state, cfg)
    unchecked.clear()


def watch_for_spike(step: int, loss: float, state: State, cfg: TrainingConfig) -> None:
    """While a spike is in `state.spikes`, the last checkpoint before it is not removed."""
    recent = state.recent_losses
    still_the_last_one = state.spikes and step - state.spikes[-1][0] < WINDOW
    if len(recent) >= FEWEST and not still_the_last_one and loss > max(recent[-FEWEST:]):
        usual = statistics.median(recent)
        noise = statistics.fmean(abs(after - before) for before, after in itertools.pairwise(recent))
        margin = max(0.5, 0.3 * abs(usual), 6 * noise)
        if loss > usual + margin:
            state.spikes.append((step, usual + min(margin / 2, 0.1 * abs(usual) + noise)))
            warn(
                f"the loss jumped from about {usual:.3f} to {loss:.3f} at step {step}. The last checkpoint before "
                f"that spike is kept until the loss is back; if it stays up, lower {rate_keys(cfg)}"
            )
    state.recent_losses = [*recent[1 - WINDOW :], loss]
    if state.spikes:
        now = statistics.median(state.recent_losses[-FEWEST:])
        state.spikes = [(at, healed) for at, healed in state.spikes if step - at < FEWEST or now > healed]


def warn_of_new_rate(last_row: dict[str, Any], schedule: Callable[[int, float], float]) -> None:
    """On a resume: compare the last logged rate with what the schedule, as it now stands, gives for that update."""
    if before := last_row.get("lr"):
        step = last_row["iter"] - 1
        now = schedule(step, last_row.get("seconds", 0) * step / (step + 1))
        if not 0.8 < now / before < 1.25:
            warn(
                f"the learning rate jumps from {before:.3g} to {now:.3g}, as the schedule has changed"
                + ("; the loss may rise for a while" if now > before else "")
            )
