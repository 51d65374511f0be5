"""A GPU's kernel is used only after it has matched the plain path here, forward and backward, on a small input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.trust import trusted
from model import MLP, attend, linear
from trainer_config import Architecture
from utils import autocast, gather, warn

TOLERANCE = 0.03  # of the largest value; bfloat16 rounds at 0.004
Path = Callable[[], Tensor]


def agrees(name: str, prepare: Callable[[], tuple[Path, Path, list[Tensor]]]) -> bool:
    """`prepare` gives the fast path, the plain one, and what they are differentiated by. All ranks decide alike."""
    problem = None
    try:
        with torch.random.fork_rng(devices=[]):
            fast, plain, inputs = prepare()
            results = []
            for path in (fast, plain):
                output = path().float()
                results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
        for ours, theirs in zip(*results, strict=True):
            error, size = (ours - theirs).abs().max().item(), theirs.abs().max().item()
            if not error <= TOLERANCE * size:
                problem = f"it is off by {error:.2g} in {size:.2g}"
    except Exception as error:  # a kernel can fail in any way
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    if problem := next(filter(None, gather(problem)), None):
        warn(f"{name} fails its check ({problem}), so this run takes the plain and slower path")
    return not problem


def check_flex(arch: Architecture, device: torch.device, dtype: str) -> None:
    """One document is as long as the context, up to 8,192 tokens, so that an edit to `attend` shows."""
    from layers import documents

    def prepare() -> tuple[Path, Path, list[Tensor]]:
        positions = torch.cat([torch.arange(n) for n in (5, 1, 130, min(arch.block_size, 8192))])[None].to(device)
        kind = getattr(torch, dtype.removeprefix("pure_"))
        shapes = [
            (1, heads, positions.shape[1], arch.head_width) for heads in (arch.n_head, arch.kv_heads, arch.kv_heads)
        ]
        q, k, v = (torch.randn(shape).to(device, kind).requires_grad_() for shape in shapes)
        tiles, pieces = documents.tiles(positions), documents.pieces(positions)
        fast = torch.compile(lambda: tiles.attend(attend, q, k, v, 0.0), dynamic=False)
        return fast, lambda: pieces.attend(attend, q, k, v, 0.0), [q, k, v]

    def prepare_large_scores() -> tuple[Path, Path, list[Tensor]]:
        """FlexAttention would skip an edit that shows only at those, such as a cap."""
        q, k, v = (torch.randn(1, 1, 64, arch.head_width, requires_grad=True) for _ in range(3))
        stock = partial(F.scaled_dot_product_attention, is_causal=True)
        return lambda: stock(30 * q, k, v), lambda: attend(30 * q, k, v, None, 0.0), [q, k, v]

    if arch.dropout:  # FlexAttention has none
        return
    if agrees("FlexAttention", prepare_large_scores) and agrees("FlexAttention", prepare):
        trusted["flex"] = device.type


def check_grouped(task: Any) -> bool:
    """On three new experts of the model's shape, of which one stays idle."""
    from layers import experts

    model, device, dtype = task.model, task.device, task.dtype

    def prepare() -> tuple[Path, Path, list[Tensor]]:
        layer = experts.Experts(model.arch.model_copy(update={"n_expert": 3}), "", linear, MLP)
        weights = list(layer.experts.parameters())
        for weight in weights:
            weight.data = torch.randn(weight.shape) * weight.shape[-1] ** -0.5
        layer.to(device)
        x = torch.randn(37, model.arch.n_embd).to(device).requires_grad_()
        owners = (torch.arange(37, device=device) > 10) * 2
        fast, plain = (autocast(device, dtype)(path) for path in (layer.grouped, layer.in_turn))
        return lambda: fast(x, owners), lambda: plain(x, owners), [x, *weights]

    first: nn.Module = model.get_submodule("layers.0.mlp.experts.0")
    owned = [weight for layer in first.children() if type(layer) is nn.Linear for weight in layer.parameters()]
    only_linear = len(owned) == len([*first.parameters(), *first.buffers()])  # so no adapter, and no other weight
    if "bfloat16" in dtype and only_linear and agrees("the grouped product of experts", prepare):
        trusted["grouped"] = device.type
    return "grouped" in trusted
