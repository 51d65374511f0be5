"""The arithmetic of a stored LoRA adapter: the change that it makes to each weight."""

from functools import partial

import torch
from torch import Tensor

from resume import Weights
from trainer_config import Architecture

TOKEN_ROWS = "new_tokens.lora_rows."  # and then the table's name; see hf/new_tokens.py


def plain_adapter(adapter: Weights, layer: str) -> tuple[Tensor, Tensor]:
    """A and B of the change B @ A to the original weight. PiSSA first took its starting product out of that."""
    a, b = (adapter[f"{layer}.lora_{part}.default.weight"]().float() for part in "AB")
    if f"{layer}.pissa_A" not in adapter:
        return a, b
    return torch.cat((a, adapter[f"{layer}.pissa_A"]())), torch.cat((b, -adapter[f"{layer}.pissa_B"]()), dim=1)


def adapted_layers(adapter: Weights) -> list[str]:
    return [name.partition(".lora_A")[0] for name in adapter if ".lora_A" in name]


def adapted_tables(adapter: Weights) -> list[str]:
    return [name.removeprefix(TOKEN_ROWS) for name in adapter if name.startswith(TOKEN_ROWS)]


def is_transposed(arch: Architecture) -> bool:
    """Whether its blocks hold their matrices as (inputs, outputs), as transformers' Conv1D does."""
    return bool(arch.transformers and arch.transformers["transposed"])


def merge_adapter(weights: Weights, adapter: Weights, scale: float, arch: Architecture) -> Weights:
    def merged(layer: str) -> Tensor:
        a, b = plain_adapter(adapter, layer)
        factors = (a.T, b.T) if is_transposed(arch) else (b, a)
        return torch.addmm(weights[f"{layer}.weight"]().float(), *factors, alpha=scale)

    def with_rows(table: str) -> Tensor:
        rows = adapter[TOKEN_ROWS + table]().float()
        return weights[f"{table}.weight"]().float().index_add(0, torch.tensor(arch.new_tokens), rows)

    layers = {f"{layer}.weight": partial(merged, layer) for layer in adapted_layers(adapter)}
    tables = {f"{table}.weight": partial(with_rows, table) for table in adapted_tables(adapter)}
    return weights | layers | tables
