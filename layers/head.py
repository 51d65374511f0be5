"""The output head fused with its loss, a chunk of rows at a time, so that the logits of a batch never all exist.

Those logits are the largest thing in a small model's step: 128 x 256 tokens x 50,257 ids take 6.6 GB in float32.
The gradient of cross-entropy with respect to them is just softmax minus one-hot, so each chunk's share of the
gradients is made while the chunk is at hand.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits per chunk: on a CPU they should stay in the cache, and on a GPU fill the machine.
CPU_CHUNK, GPU_CHUNK = 1 << 22, 1 << 28


def softmax_(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities, in the logits' place, and the targets' log-probabilities in float32."""
    if torch.compiler.is_compiling():
        log_total = logits.float().logsumexp(-1, keepdim=True)
        picked = logits.gather(1, targets) - log_total
        return (logits - log_total).exp().to(logits.dtype), picked
    # Eagerly, that would take several float32 passes. Any one id's logit and probability give the normaliser,
    # and the likeliest id's probability cannot underflow.
    picked, top = logits.gather(1, targets).float(), logits.amax(-1, keepdim=True).float()
    probs = torch.softmax(logits, -1, out=logits)
    return probs, picked - top + probs.amax(-1, keepdim=True).float().log()


kernels: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {"softmax": softmax_}


def compile_head() -> None:
    kernels["softmax"] = torch.compile(softmax_)


def chunked_logits(x: Tensor, weight: Tensor, n_ids: int) -> Iterator[tuple[slice, Tensor]]:
    size = max(CPU_CHUNK // n_ids, x.shape[1], 1) if x.device.type == "cpu" else max(GPU_CHUNK // n_ids, 1)
    for start in range(0, len(x), size):
        logits = x[start : start + size] @ weight.T
        logits[:, n_ids:] = -torch.inf
        yield slice(start, start + size), logits


def product_weight(weight: Tensor) -> Tensor:
    """The head in autocast's type, with the vocabulary padded to the multiple of 64 that tensor cores want."""
    if torch.is_autocast_enabled(weight.device.type):
        # Softmax ignores what all ids share. Left in, it would use up the few digits: GPT-2's logits are near -100.
        half = torch.empty_like(weight, dtype=torch.get_autocast_dtype(weight.device.type))
        weight = torch.sub(weight, weight[:: len(weight) // 512 + 1].mean(0), out=half)
    return F.pad(weight, (0, 0, 0, -len(weight) % 64)) if weight.is_cuda else weight


def product_inputs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = product_weight(weight.detach())
    return x.to(weight.dtype), weight


def sweep(
    x: Tensor,
    weight: Tensor,
    n_ids: int,
    targets: Tensor,
    scale: Tensor,
    wanted: tuple[bool, ...],
    teacher: tuple[Tensor, Tensor] | None = None,
    kd_coef: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each row's loss (N,), and if `wanted` the gradients of sum(scale x loss) with respect to x and the weight."""
    targets, scale = targets[:, None], scale[:, None]
    losses = torch.empty(len(x), 1, device=x.device)
    grad_x = torch.empty(x.shape, device=x.device) if wanted[0] else None
    grad_weight = None
    with torch.autocast(x.device.type, enabled=False):
        for rows, logits in chunked_logits(x, weight, n_ids):
            if teacher is not None:
                soft = (teacher[0][rows] @ teacher[1].T)[:, :n_ids].float().log_softmax(-1)
                kl = F.kl_div(logits[:, :n_ids].float().log_softmax(-1), soft, reduction="none", log_target=True)
            probs, picked = kernels["softmax"](logits, targets[rows])
            losses[rows] = -picked if teacher is None else kd_coef * kl.sum(-1, keepdim=True) - (1 - kd_coef) * picked
            if not any(wanted):
                continue
            # From here on `probs` is the gradient of the logits. The target's entry is made in float32, where
            # a probability near 1 still differs from 1.
            probs.scatter_(1, targets[rows], (picked.exp() - (1 - kd_coef)).to(probs.dtype))
            if teacher is not None:
                probs[:, :n_ids] -= kd_coef * soft.exp()
            if grad_x is not None:
                grad_x[rows] = (probs @ weight) * scale[rows]
            if wanted[1]:
                share = probs.T @ (x[rows] * scale[rows]).to(x.dtype)
                grad_weight = share.float() if grad_weight is None else grad_weight.add_(share)
    return losses[:, 0], grad_x, None if grad_weight is None else grad_weight[:n_ids]


class SummedLoss(torch.autograd.Function):
    """The gradients are made in the forward pass, which spares computing the logits twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, *options: Any) -> Tensor:
        losses, *ctx.grads = sweep(*product_inputs(x, weight), len(weight), targets, weights, *options)
        return (losses * weights).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None, None, None


class LogProbs(torch.autograd.Function):
    """Each token's weight is known only in the backward pass, so the logits are computed again there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.n_ids = len(weight)
        x, weight = product_inputs(x, weight)
        ctx.save_for_backward(x, weight, targets)
        return -sweep(x, weight, ctx.n_ids, targets, targets, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets = ctx.saved_tensors
        return *sweep(x, weight, ctx.n_ids, targets, -upstream, ctx.needs_input_grad[:2])[1:], None


def head_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    teacher: tuple[Tensor, Tensor] | None = None,
    kd_coef: float = 0.0,
) -> Tensor:
    """The weighted sum of the cross-entropies of x (N, C) through weight (V, C).

    A `teacher` is its own hidden states and head; `kd_coef` of each row's loss is then the KL from it.
    """
    weights = torch.ones(len(x), device=x.device) if weights is None else weights
    wanted = tuple(torch.is_grad_enabled() and t.requires_grad for t in (x, weight))
    return SummedLoss.apply(x, weight, targets, weights, wanted, teacher and product_inputs(*teacher), kd_coef)


def head_logprobs(x: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability (N,) of each target."""
    return LogProbs.apply(x / temperature, weight, targets)
