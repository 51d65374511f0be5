"""A GPU's kernel is used only after it has matched the plain path here, forward and backward, on a small input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import documents, experts
from layers.trust import trusted
from model import MLP, attend, linear
from trainer_config import Architecture, check
from utils import autocast, gather, warn

TOLERANCE = 0.03  # of the largest value; bfloat16 rounds at 0.004


@contextmanager
def trial(kernel: str, title: str, device: torch.device) -> Iterator[None]:
    """The kernel is trusted if what runs inside fails on no rank."""
    problem = ""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:  # a kernel can fail in any way
        problem = repr(error)[:200]
    if problem := max(gather(problem)):
        warn(f"{title} fails its check ({problem}), so this run takes the plain and slower path")
    else:
        trusted[kernel] = device.type


def compare(fast: Tensor, plain: Tensor, *inputs: Tensor) -> None:
    """Two outputs, and their gradients by `inputs`."""
    results = [[output, *torch.autograd.grad(output.sin().sum(), inputs)] for output in (fast.float(), plain.float())]
    for ours, theirs in zip(*results, strict=True):
        error, size = (ours - theirs).abs().max().item(), theirs.abs().max().item()
        check(error <= TOLERANCE * size, f"it is off by {error:.2g} in {size:.2g}")


def check_flex(arch: Architecture, device: torch.device, dtype: str) -> None:
    if arch.dropout:  # FlexAttention has none
        return
    with trial("flex", "FlexAttention", device):
        # It would skip an edit to `attend` that shows only at large scores, such as a cap,
        q, k, v = torch.randn(3, 1, 1, 64, arch.head_width, requires_grad=True)
        compare(F.scaled_dot_product_attention(30 * q, k, v, is_causal=True), attend(30 * q, k, v, None, 0.0), q, k, v)

        # or only in a long document, such as a window.
        positions = torch.cat([torch.arange(n) for n in (5, 1, 130, min(arch.block_size, 8192))])[None].to(device)
        kind = getattr(torch, dtype.removeprefix("pure_"))
        q, k, v = (
            torch.randn(1, heads, positions.numel(), arch.head_width).to(device, kind).requires_grad_()
            for heads in (arch.n_head, arch.kv_heads, arch.kv_heads)
        )
        fast = torch.compile(documents.tiles(positions).attend, dynamic=False)
        plain = documents.pieces(positions).attend
        compare(fast(attend, q, k, v, 0.0), plain(attend, q, k, v, 0.0), q, k, v)


def check_grouped(task: Any) -> bool:
    """On three new experts of the model's shape, of which one stays idle."""
    arch, device = task.model.arch, task.device
    first = task.model.layers[0].mlp.experts[0]
    owned = [weight for layer in first.children() if type(layer) is nn.Linear for weight in layer.parameters()]
    only_linear = len(owned) == len([*first.parameters(), *first.buffers()])  # so no adapter, and no other weight
    if "bfloat16" in task.dtype and only_linear:
        with trial("grouped", "the grouped product of experts", device):
            layer = experts.Experts(arch.model_copy(update={"n_expert": 3}), "", linear, MLP)
            for weight in layer.parameters():
                nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
            layer.to(device)
            x = torch.randn(37, arch.n_embd).to(device).requires_grad_()
            owners = (torch.arange(37, device=device) > 10) * 2
            with autocast(device, task.dtype):
                fast, plain = layer.grouped(x, owners), layer.in_turn(x, owners)
            compare(fast, plain, x, *layer.experts.parameters())
    return "grouped" in trusted
