"""LoRA through peft, on a base that may be held in 4 or 8 bits: through bitsandbytes, or as hqq rounds it."""

import copy
import logging
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf.freezing import adaptable
from resume import Weights, is_adapter
from trainer_config import AdapterConfig
from utils import require, seed_from

logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of kernels never used
peft = require("peft")


class HqqLinear(nn.Linear):
    """hqq's 4-bit weights, at its defaults. Its own layer would fix one dtype, and save its settings as weights."""

    def __init__(self, weight: Tensor, bias: nn.Parameter) -> None:
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.quantizer = require("hqq.core.quantize").Quantizer
        packed, meta = self.quantizer.quantize(
            weight, nbits=4, group_size=64, axis=1, round_zero=True, device=str(weight.device)
        )
        self.weight = nn.Parameter(packed.clone(), requires_grad=False)
        self.bias = bias
        self.meta = copy.deepcopy(meta) | {"compute_dtype": torch.float32}  # autograd refuses hqq's own tensors

    def product(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.quantizer.dequantize(self.weight, self.meta).to(x.dtype), bias)

    def forward(self, x: Tensor) -> Tensor:
        """The backward pass unpacks the matrix again. Keeping it would undo the saving."""
        return checkpoint(self.product, x, use_reentrant=False, preserve_rng_state=False)


def quantized(layer: Any, kind: str) -> nn.Module:
    """In place of an nn.Linear, or of transformers' Conv1D. It is frozen."""
    weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T.contiguous()
    if kind == "hqq":
        return HqqLinear(weight, layer.bias).requires_grad_(False)
    layers = require("bitsandbytes").nn
    warnings.filterwarnings("ignore", message="MatMul8bitLt: inputs will be cast")
    shape = (*weight.T.shape, layer.bias is not None)
    if kind == "4bit":
        packed = layers.Linear4bit(*shape, quant_type="nf4")
    else:
        packed = layers.Linear8bitLt(*shape, has_fp16_weights=False)
    # With this on, one evaluation on a CPU repacks the weights, and later gradients are silently wrong.
    packed.support_avx512bf16_for_cpu = False
    packed.load_state_dict(layer.state_dict() | {"weight": weight})
    return packed.requires_grad_(False).to(weight.device)


class LoraLinear(peft.tuners.lora.Linear):  # type: ignore[name-defined]
    """peft's layer around `base`, with the scaling and the sum folded into the last product."""

    def __init__(self, base: nn.Module, cfg: AdapterConfig) -> None:
        config = peft.LoraConfig(
            lora_dropout=cfg.lora_dropout,
            init_lora_weights="pissa" if cfg.pissa else True,
            fan_in_fan_out=not isinstance(base, nn.Linear),
        )
        super().__init__(base, "default", config, cfg.lora_rank, cfg.lora_alpha)
        if cfg.pissa:  # what was taken out of the base weight, which merging and export need to know
            self.pissa_A = copy.deepcopy(self.lora_A.default.weight).requires_grad_(False)
            self.pissa_B = copy.deepcopy(self.lora_B.default.weight).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        low = self.lora_A.default(self.lora_dropout.default(x)).flatten(0, -2)
        base = self.base_layer(x)
        update = self.lora_B.default.weight.T
        return torch.addmm(base.flatten(0, -2), low, update, alpha=self.scaling["default"]).view(base.shape)


def add_lora(block: nn.Module, prefix: str, cfg: AdapterConfig, saved: Weights, seed: int) -> None:
    layers, targets = adaptable(block), adaptable(block, cfg.target_modules)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_from(seed, prefix))
        for name, layer in targets.items():
            block.set_submodule(name, LoraLinear(layer, cfg))
    for name, weight in block.named_parameters():
        if prefix + name in saved and is_adapter(name):
            weight.data.copy_(saved[prefix + name]())
    if cfg.quantize:  # after PiSSA, which needs the exact weights
        for name, layer in layers.items():
            block.set_submodule(f"{name}.base_layer" if name in targets else name, quantized(layer, cfg.quantize))
