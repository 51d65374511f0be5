"""LoRA through peft, on a base that may be quantised."""

import logging
import warnings
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from storage.tensors import Weights
from storage.trained import is_adapter
from trainer_config import AdapterConfig
from utils import UserError, require, seed_from


def projections(module: nn.Module) -> list[str]:
    return sorted({name.rpartition(".")[2] for name, _ in module.named_modules() if name.endswith("_proj")})


def lora_forward(layer: Any, x: Tensor) -> Tensor:
    """What peft's forward computes, with the scaling and the sum folded into the last product."""
    low = layer.lora_A.default(layer.lora_dropout.default(x)).flatten(0, -2)
    base = layer.base_layer(x)
    update = layer.lora_B.default.weight.T
    return torch.addmm(base.flatten(0, -2), low, update, alpha=layer.scaling["default"]).view(base.shape)


def add_lora(
    block: nn.Module, prefix: str, cfg: AdapterConfig, saved: Weights, seed: int, device: torch.device
) -> None:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of kernels never used
    peft = require("peft")
    training = [p for p in block.parameters() if p.requires_grad]
    targets = cfg.target_modules or projections(block)
    config = peft.LoraConfig(
        r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, lora_dropout=cfg.lora_dropout, target_modules=targets,
        init_lora_weights="pissa" if cfg.pissa else True,
    )  # fmt: skip
    narrowest = min(
        min(m.weight.shape)
        for name, m in block.named_modules()
        if isinstance(m, nn.Linear) and name.endswith(tuple(targets))
    )
    if cfg.pissa and cfg.lora_rank > narrowest:
        raise UserError(f"pissa needs lora_rank={narrowest} or less for this model")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_from(seed, prefix))
        peft.inject_adapter_in_model(config, block)
    for layer in block.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.forward = MethodType(lora_forward, layer)  # a partial would compile anew for each layer
            if cfg.pissa:  # what was taken out of the base weight, which merging and export need to know
                layer.pissa_A = nn.Parameter(layer.lora_A.default.weight.detach().clone(), requires_grad=False)
                layer.pissa_B = nn.Parameter(layer.lora_B.default.weight.detach().clone(), requires_grad=False)
    for name, p in block.named_parameters():
        if prefix + name in saved and is_adapter(name):
            p.data.copy_(saved[prefix + name]())
    for p in training:
        p.requires_grad = True
    if cfg.quantize:  # after PiSSA, which needs the exact weights
        quantize(block, cfg.quantize, device)


def quantize(block: nn.Module, bits: str, device: torch.device) -> None:
    bnb = require("bitsandbytes").nn
    warnings.filterwarnings("ignore", message="MatMul8bitLt: inputs will be cast")
    for name, old in list(block.named_modules()):
        if type(old) is nn.Linear and name.endswith(("_proj", ".base_layer")):
            shape = (old.in_features, old.out_features, old.bias is not None)
            new = (
                bnb.Linear4bit(*shape, quant_type="nf4")
                if bits == "4bit"
                else bnb.Linear8bitLt(*shape, has_fp16_weights=False)
            )
            # With this on, one evaluation on a CPU repacks the weights, and later gradients are silently wrong.
            new.support_avx512bf16_for_cpu = False
            new.load_state_dict(old.state_dict())
            block.set_submodule(name, new.requires_grad_(False).to(device))
