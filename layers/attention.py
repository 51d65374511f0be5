"""The arithmetic of attention: the kernel, the document mask, and rotary positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_config import Architecture

SHORT_ROW = 384


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Attention over (B, H, T, D). Without a mask it is causal, and a lone query sees every key."""
    length, groups, on_cpu = q.shape[2], q.shape[1] // k.shape[1], q.device.type == "cpu"
    if on_cpu and q.dtype == torch.bfloat16 and 1 < length <= SHORT_ROW:
        return attend_short(q, k, v, mask, dropout)
    flash = q.is_cuda and mask is None and q.dtype == torch.bfloat16
    if groups > 1 and not (on_cpu or flash):  # CUDA's other fused kernel wants a key head per query head
        k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None and length > 1, enable_gqa=groups > 1)


def attend_short(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """On a CPU, two plain bfloat16 products are several times faster than the fused kernel while rows are short."""
    (B, H, T, D), K = q.shape, k.shape[1]
    mask = torch.ones(1, 1, T, T, dtype=torch.bool).tril() if mask is None else mask
    bias = torch.where(mask, q.new_zeros(()), -torch.inf)[:, :, None]
    scores = (q.reshape(B, K, -1, D) * D**-0.5) @ k.mT  # the query heads that share a key head, one below another
    probs = (scores.view(B, K, H // K, T, -1) + bias).softmax(-1).flatten(2, 3)
    return (F.dropout(probs, dropout) @ v).view(B, H, T, D)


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
