"""The arithmetic of a stored LoRA adapter: the change that it makes to each weight."""

from functools import partial

import torch
from torch import Tensor

from storage.tensors import Weights


def plain_adapter(adapter: Weights, layer: str) -> tuple[Tensor, Tensor]:
    """A and B of the change B @ A to the original weight. PiSSA first took its starting product out of that."""
    a, b = (adapter[f"{layer}.lora_{part}.default.weight"]().float() for part in "AB")
    if f"{layer}.pissa_A" not in adapter:
        return a, b
    return torch.cat((a, adapter[f"{layer}.pissa_A"]())), torch.cat((b, -adapter[f"{layer}.pissa_B"]()), dim=1)


def adapted_layers(adapter: Weights) -> list[str]:
    return [name.partition(".lora_A")[0] for name in adapter if ".lora_A" in name]


def merge_adapter(weights: Weights, adapter: Weights, scale: float) -> Weights:
    def merged(layer: str) -> Tensor:
        a, b = plain_adapter(adapter, layer)
        return torch.addmm(weights[f"{layer}.weight"]().float(), b, a, alpha=scale)

    return weights | {f"{layer}.weight": partial(merged, layer) for layer in adapted_layers(adapter)}
