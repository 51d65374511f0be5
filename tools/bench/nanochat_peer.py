"""nanochat's own model and optimiser, from a checkout, on rows that trainlet's loader has made.

Its training script needs its own tokenizer and data, so this loop stands in for it, with that script's default rates
and schedules (commit 92d63d4). Two things differ, both in its favour at small sizes: the rates are not scaled down for
a small batch, and the weight decay is 0.1.
"""

import math
import os
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from tools.bench.race import native_dtype

RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
WEIGHT_DECAY, WARM_UP, COOL_DOWN, LAST_RATE = 0.1, 40, 0.65, 0.05


def training_time(clock: list[float]) -> float:
    """From the time at the start and after each step. The first two may compile, so each counts as a usual one."""
    seconds = np.diff(clock).tolist()
    return sum(seconds[2:]) + len(seconds[:2]) * median(seconds)


def set_schedules(optimizer: Any, step: int, steps: int) -> None:
    cooled = float(np.interp(step, [(1 - COOL_DOWN) * steps, steps], [0, 1]))
    height = (step + 1) / WARM_UP if step < WARM_UP else 1 - (1 - LAST_RATE) * cooled
    momentum = 0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * cooled
    for group in optimizer.param_groups:
        group["lr"] = height * group["initial_lr"]
        if group["kind"] == "muon":
            group["momentum"] = momentum
            group["weight_decay"] = WEIGHT_DECAY * math.cos(math.pi / 2 * step / steps) ** 2


def train(
    batches: torch.Tensor, shape: dict[str, int], scale: float, seed: int, device: str, compile: bool
) -> tuple[Any, float]:
    """The trained model, and its training time."""
    os.environ["NANOCHAT_DTYPE"] = native_dtype(device)  # which it reads on import
    from nanochat.gpt import GPT, GPTConfig

    torch.manual_seed(seed)
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    config = GPTConfig(sequence_len=batches.shape[2] - 1, n_kv_head=shape["n_head"], window_pattern="L", **shape)
    model = GPT(config).to(device)
    model.init_weights()
    rates = {name: scale * rate for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(**rates, weight_decay=WEIGHT_DECAY)
    forward = torch.compile(model, dynamic=False, disable=not compile)
    clock = [perf_counter()]
    for step, rows in enumerate(batches):
        ids = rows.long()
        set_schedules(optimizer, step, len(batches))
        loss = forward(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        model.zero_grad()
        loss.item()  # waits for a GPU, as trainlet's side does to log
        clock.append(perf_counter())
    return model, training_time(clock)
