"""nanochat's own model and optimiser, from a checkout, on rows that trainlet's loader has made.

Its training script needs its own tokenizer and data, so this loop stands in for it, with that script's default rates
and schedules (commit 92d63d4). Two things differ, both in its favour at small sizes: the rates are not scaled down for
a small batch, and the weight decay is 0.1.
"""

import importlib
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.launch import open_run
from objectives import OBJECTIVES

RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
WEIGHT_DECAY, WARM_UP, COOL_DOWN, LAST_RATE = 0.1, 40, 0.65, 0.05


def write_rows(arguments: list[str], steps: int, folder: str) -> dict[str, float]:
    """What a run with these arguments trains on, in its order, and all that it validates on. Returns its shape."""
    with open_run([*arguments, "dry_run=true"], OBJECTIVES) as run:
        objective = OBJECTIVES["pretrain"](run, torch.device("cpu"), "float32")
    data, arch, size = objective.data, objective.arch, objective.rows_per_step
    rows = np.stack([data.row(number) for number in range(steps * size)])
    np.save(Path(folder, "train.npy"), rows.reshape(steps, size, -1))
    (windows,) = data.val.values()
    held_out = [windows.get(0, 0)[:1], *(windows.get(index, 0)[1:] for index in range(len(windows)))]
    np.concatenate(held_out).astype(np.uint16).tofile(Path(folder, "val.bin"))
    shape = {"vocab_size": arch.vocab_size, "n_layer": arch.n_layer, "n_head": arch.n_head, "n_embd": arch.n_embd}
    return shape | {"steps_in_an_epoch": data.rows_per_epoch // size}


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
    checkout: str, folder: str, shape: dict[str, int], scale: float, seed: int, device: str, dtype: str, compile: bool
) -> tuple[Any, list[float]]:
    """The trained model, and the seconds of each step."""
    os.environ["NANOCHAT_DTYPE"] = dtype
    sys.path.insert(0, checkout)
    gpt, batches = importlib.import_module("nanochat.gpt"), np.load(Path(folder, "train.npy"))
    torch.manual_seed(seed)
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    config = gpt.GPTConfig(sequence_len=batches.shape[2] - 1, n_kv_head=shape["n_head"], window_pattern="L", **shape)
    model = gpt.GPT(config).to(device)
    model.init_weights()
    rates = {name: scale * rate for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(**rates, weight_decay=WEIGHT_DECAY)
    forward, seconds = torch.compile(model, dynamic=False, disable=not compile), []
    for step, rows in enumerate(batches):
        start = time.perf_counter()
        ids = torch.from_numpy(rows.astype(np.int64)).to(device)
        set_schedules(optimizer, step, len(batches))
        loss = forward(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        model.zero_grad()
        loss.item()  # waits for a GPU, as trainlet's side does to log
        seconds.append(time.perf_counter() - start)
    return model, seconds
