"""The arithmetic of attention: the kernel, the document mask, and rotary positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_config import Architecture


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Fused attention over (B, H, T, D). Without a mask it is causal, and a lone query sees every key."""
    causal, grouped = mask is None and q.shape[2] > 1, q.shape[1] != k.shape[1]
    if q.device.type != "cpu":
        if grouped and mask is not None:  # CUDA's kernel for masks wants a key head for each query head
            k, v, grouped = (
                k.repeat_interleave(q.shape[1] // k.shape[1], 1),
                v.repeat_interleave(q.shape[1] // k.shape[1], 1),
                False,
            )
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped)
    # On a CPU the half-precision kernel only wins on long rows.
    dtype = v.dtype if q.shape[2] >= 512 or q.shape[2] == 1 else torch.float32
    with torch.autocast("cpu", enabled=False):
        y = F.scaled_dot_product_attention(
            q.to(dtype), k.to(dtype), v.to(dtype), mask, dropout, causal, enable_gqa=grouped
        )
    return y.to(v.dtype)


def document_mask(index: Tensor, positions: Tensor, n_keys: int) -> Tensor:
    """(B, 1, T, keys): the token at `index` sees itself and the `positions` tokens before it."""
    keys = torch.arange(n_keys, device=index.device)
    return ((keys <= index[..., None]) & (keys >= (index - positions)[..., None]))[:, None]


def rotary_angles(arch: Architecture, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines (B, T, 1, D) for `rotate`, with the wavelengths that `rope_scaling` asks for."""
    width, scaling, gain = arch.head_width, arch.rope_scaling, 1.0
    pair = torch.arange(width // 2, device=positions.device, dtype=torch.float32)
    speed = 1.0 / arch.rope_theta ** (2 * pair / width)  # radians per position
    if scaling is not None:
        factor, length = scaling.factor, scaling.original_length or arch.block_size
        if scaling.type == "linear":
            speed = speed / factor
        elif scaling.type == "dynamic":  # the base grows once a row is longer than the original context
            stretch = factor * (positions.amax(1)[:, None, None] + 1).clamp(min=length) / length - (factor - 1)
            speed = speed / stretch ** (2 * pair / (width - 2))
        else:  # slow pairs are stretched, fast ones are kept, and a ramp joins them
            if scaling.type == "llama3":
                turns = length * speed / (2 * math.pi)
                kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            else:  # YaRN's ramp runs from the pair that turns 32 times in the context to the one that turns once
                first, last = (width / 2 * math.log(length / (2 * math.pi * n), arch.rope_theta) for n in (32, 1))
                first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
                kept, gain = 1 - (pair - first) / max(last - first, 1e-3), 1 + 0.1 * math.log(factor)
            speed = torch.lerp(speed / factor, speed, kept.clamp(0, 1))
    angle = (positions[..., None] * speed)[:, :, None]
    cos, sin = angle.cos() * gain, angle.sin() * gain
    return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + D/2) by its position's angle."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))
