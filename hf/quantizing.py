"""Holding a block's frozen matrices in 4 or 8 bits: through bitsandbytes, or as hqq rounds them."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from utils import UserError, require

HQQ = {"nbits": 4, "group_size": 64, "axis": 1, "round_zero": True}  # its own defaults


class HqqLinear(nn.Linear):
    """hqq's 4-bit weights. Its own layer would fix one dtype, and fill the state dict with its settings."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        if weight.numel() % (2 * HQQ["group_size"]):
            raise UserError(f"hqq cannot pack a matrix of {list(weight.shape)} in groups of 64; use quantize=4bit")
        self.quantizer = require("hqq.core.quantize").Quantizer
        packed, meta = self.quantizer.quantize(weight, **HQQ, device=str(weight.device))
        self.weight = nn.Parameter(packed.clone(), requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.meta = meta | {
            "compute_dtype": torch.float32,
            "scale": meta["scale"].clone(),
            "zero": meta["zero"].clone(),
        }

    def product(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.quantizer.dequantize(self.weight, self.meta).to(x.dtype), bias)

    def forward(self, x: Tensor) -> Tensor:
        """The backward pass unpacks the matrix again. Keeping it would undo the saving."""
        return checkpoint(self.product, x, use_reentrant=False, preserve_rng_state=False)


def bitsandbytes_linear(weight: Tensor, bias: Tensor | None, bits: str) -> nn.Module:
    layers = require("bitsandbytes").nn
    warnings.filterwarnings("ignore", message="MatMul8bitLt: inputs will be cast")
    shape = (weight.shape[1], weight.shape[0], bias is not None)
    if bits == "4bit":
        layer = layers.Linear4bit(*shape, quant_type="nf4")
    else:
        layer = layers.Linear8bitLt(*shape, has_fp16_weights=False)
    # With this on, one evaluation on a CPU repacks the weights, and later gradients are silently wrong.
    layer.support_avx512bf16_for_cpu = False
    layer.load_state_dict({"weight": weight} if bias is None else {"weight": weight, "bias": bias})
    return layer.requires_grad_(False).to(weight.device)


def quantized(layer: Any, kind: str) -> nn.Module:
    """In place of an nn.Linear, or of transformers' Conv1D."""
    weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T.contiguous()
    bias = None if layer.bias is None else layer.bias.data
    return HqqLinear(weight, bias) if kind == "hqq" else bitsandbytes_linear(weight, bias, kind)
