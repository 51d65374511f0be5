"""LoRA through peft, on a base that may be quantised."""

import inspect
import logging
import re
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from resume import Weights, is_adapter
from trainer_config import AdapterConfig
from utils import UserError, require, seed_from

PLAIN_LAYERS = ("Linear", "Conv1D", "FalconLinear")  # other subclasses of nn.Linear compute something else
ROUTER = re.compile(r"gate|\w*router\w*")


@cache
def read_directly(kind: Any) -> set[str]:
    """The layers whose matrix a class of transformers multiplies by itself, and so would skip an adapter on."""
    names = set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", inspect.getsource(kind)))
    return names | {"out_proj"} if "Mamba" in kind.__name__ else names  # as its fused kernel does


def adaptable(module: nn.Module) -> dict:
    """By name: in model.py the linear layers that end in _proj, and in other families all but the routers."""
    found = {}
    for name, layer in module.named_modules():
        path, _, leaf = name.rpartition(".")
        owner: Any = type(module.get_submodule(path))
        if not owner.__module__.startswith("transformers."):
            fits = isinstance(layer, nn.Linear) and leaf.endswith("_proj")
        else:
            is_router = any(map(ROUTER.fullmatch, name.split(".")))
            fits = type(layer).__name__ in PLAIN_LAYERS and not is_router and leaf not in read_directly(owner)
        if fits:
            found[name] = layer
    return found


def projections(module: nn.Module) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in adaptable(module)})


def lora_forward(layer: Any, x: Tensor) -> Tensor:
    """What peft's forward computes, with the scaling and the sum folded into the last product."""
    low = layer.lora_A.default(layer.lora_dropout.default(x)).flatten(0, -2)
    base = layer.base_layer(x)
    update = layer.lora_B.default.weight.T
    return torch.addmm(base.flatten(0, -2), low, update, alpha=layer.scaling["default"]).view(base.shape)


def inject(block: nn.Module, targets: dict, cfg: AdapterConfig) -> None:
    peft = require("peft")
    narrowest = min(min(layer.weight.shape) for layer in targets.values())
    if cfg.pissa and cfg.lora_rank > narrowest:
        raise UserError(f"pissa needs lora_rank={narrowest} or less for this model")
    config = peft.LoraConfig(
        r=cfg.lora_rank,
        lora_alpha=cfg.lora_alpha,
        lora_dropout=cfg.lora_dropout,
        target_modules="|".join(map(re.escape, targets)),
        init_lora_weights="pissa" if cfg.pissa else True,
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
    )
    training = [weight for weight in block.parameters() if weight.requires_grad]
    peft.inject_adapter_in_model(config, block)
    for weight in training:  # which peft has frozen
        weight.requires_grad = True
    for name in targets:
        layer: Any = block.get_submodule(name)
        layer.forward = MethodType(lora_forward, layer)  # a partial would compile anew for each layer
        if cfg.pissa:  # what was taken out of the base weight, which merging and export need to know
            layer.pissa_A = nn.Parameter(layer.lora_A.default.weight.detach().clone(), requires_grad=False)
            layer.pissa_B = nn.Parameter(layer.lora_B.default.weight.detach().clone(), requires_grad=False)


def add_lora(block: nn.Module, prefix: str, cfg: AdapterConfig, saved: Weights, seed: int) -> None:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of kernels never used
    layers = adaptable(block)
    wanted = cfg.target_modules or projections(block)
    targets = {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in wanted}
    if targets:  # blocks may differ in kind
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_from(seed, prefix))
            inject(block, targets, cfg)
    for name, weight in block.named_parameters():
        if prefix + name in saved and is_adapter(name):
            weight.data.copy_(saved[prefix + name]())
    if cfg.quantize:  # after PiSSA, which needs the exact weights
        from hf.quantizing import quantized

        for name, layer in layers.items():
            block.set_submodule(f"{name}.base_layer" if name in targets else name, quantized(layer, cfg.quantize))
