"""Longer wavelengths for rotary positions, so that a model reads past the context that it was trained on."""

import math

import torch
from torch import Tensor

from trainer_config import Architecture


def stretch(arch: Architecture, speed: Tensor, positions: Tensor) -> tuple[Tensor, float]:
    """Each channel pair's radians per position as `rope_scaling` asks, and a gain for the cosines and sines."""
    scaling, width = arch.rope_scaling, 2 * len(speed)
    assert scaling is not None
    factor, length = scaling.factor, scaling.original_length or arch.block_size
    pair = torch.arange(len(speed), device=speed.device, dtype=torch.float32)
    if scaling.type == "linear":
        return speed / factor, 1.0
    if scaling.type == "dynamic":  # the base grows once a sequence is longer than the original context
        longest = (positions.amax(1)[:, None, None] + 1).clamp(min=length)
        growth = factor * longest / length - (factor - 1)
        return speed / growth ** (2 * pair / (width - 2)), 1.0
    # Slow pairs are stretched, fast ones are kept, and a ramp joins them.
    if scaling.type == "llama3":
        turns = length * speed / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        gain = 1.0
    else:  # YaRN's ramp runs from the pair that turns 32 times in the context to the one that turns once
        first, last = (width / 2 * math.log(length / (2 * math.pi * n), arch.rope_theta) for n in (32, 1))
        first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
        kept = 1 - (pair - first) / max(last - first, 1e-3)
        gain = 1 + 0.1 * math.log(factor)
    return torch.lerp(speed / factor, speed, kept.clamp(0, 1)), gain
