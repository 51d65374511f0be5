"""The arithmetic that a model needs for each token, and how much of the machine's peak a run reaches."""

import time
from typing import Any

import torch

from engine.checkpoint import State
from model import Model
from utils import world_size

# Dense half-precision TFLOP/s, from NVIDIA's data sheets. Other devices are measured.
KNOWN_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
LONG_ENOUGH = 0.01  # seconds for a product; where a precision is emulated, the largest would take a second


def peak_flops(device: torch.device, dtype: str) -> float:
    if device.type == "cuda" and dtype != "float32":
        for name, teraflops in KNOWN_PEAKS.items():
            if name in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    largest = 768 if device.type == "cpu" else 4096
    for size in (largest // 8, largest // 4, largest // 2, largest):
        x = torch.ones(size, size, device=device, dtype=getattr(torch, dtype.removeprefix("pure_")))
        seconds = min(product_seconds(x) for _ in range(3))
        if seconds > LONG_ENOUGH:
            break
    return 2 * size**3 / seconds


def product_seconds(x: torch.Tensor) -> float:
    start = time.perf_counter()
    (x @ x)[0, 0].item()
    return time.perf_counter() - start


def working_params(model: Model) -> int:
    """The weights that one token is multiplied by: shared blocks count each time, and idle experts do not."""
    if hasattr(model, "working_params"):  # one that is made of other parts counts for itself
        return model.working_params()  # type: ignore[operator]
    arch = model.arch
    total = 0 if arch.reward_head else arch.vocab_size * arch.n_embd
    for index in model.order:
        block: Any = model.layers[index]
        total += sum(p.numel() for p in block.parameters())
        if block.routed:
            idle = arch.n_expert - arch.experts_per_token
            total -= idle * sum(p.numel() for p in block.mlp.experts[0].parameters())
    return total


def flops_per_token(model: Model, block_size: int) -> int:
    """Forward and backward, counted as in the PaLM paper's appendix B."""
    arch = model.arch
    return 6 * working_params(model) + 12 * arch.n_layer * arch.n_head * arch.head_width * block_size


class Speedometer:
    """Progress, and the speed since the last reading."""

    def __init__(self, model: Model, block_size: int, device: torch.device, dtype: str, state: State) -> None:
        self.full_speed = peak_flops(device, dtype) * world_size() / flops_per_token(model, block_size)
        self.tokens, self.seconds = state.tokens, state.seconds

    def read(self, state: State) -> dict[str, float]:
        speed = (state.tokens - self.tokens) / (state.seconds - self.seconds)
        self.tokens, self.seconds = state.tokens, state.seconds
        return {"tokens": state.tokens, "seconds": state.seconds, "tokens_per_s": speed, "mfu": speed / self.full_speed}
