"""The output head fused with its loss, a chunk of rows at a time, so that the logits of a batch never all exist.

Those logits are the largest thing in a small model's step: 128 x 256 tokens x 50,257 ids take 6.6 GB in float32.
The gradient of cross-entropy with respect to them is just softmax minus one-hot, so each chunk's share of the
gradients is made while the chunk is at hand.

That holds while `Model.logits` is one matrix product. If it does anything more, it is called as it stands, and
autograd does the rest: still a chunk at a time, but slower.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

Logits = Callable[[Tensor], Tensor]  # a model's `logits`

# Logits per chunk: on a CPU they should stay in the cache, and on a GPU fill the machine.
CPU_CHUNK, GPU_CHUNK = 1 << 22, 1 << 28


class DoesMore(BaseException):
    """Ends a `Probe`. It is no Exception, so that the function under test cannot catch it by accident."""


class Probe(TorchFunctionMode):
    """Follows a function's calls into torch without making them, and allows only F.linear(hidden, weight)."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.hidden = hidden
        self.product = torch.empty(0)  # stands for the result
        self.weight: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if func is not F.linear or kwargs or args[0] is not self.hidden or self.weight is not None:
            raise DoesMore
        if len(args) > 2 and args[2] is not None:  # a bias
            raise DoesMore
        self.weight = args[1]
        return self.product


def plain_weight(logits: Logits, hidden: Tensor) -> Tensor | None:
    """The matrix, if all that `logits` does is multiply by one. Trying values would miss a cap not yet reached."""
    try:
        with Probe(hidden) as probe:
            return probe.weight if logits(hidden) is probe.product else None
    except DoesMore:
        return None


def softmax_(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The other ids' probabilities, in the logits' place, and the targets' log-probabilities in float32."""
    if torch.compiler.is_compiling() or logits.dtype == torch.float16:
        logprobs = logits.float().log_softmax(-1)
        return logprobs.exp().to(logits.dtype), logprobs.gather(1, targets)
    # Run eagerly, those float32 passes would cost more than the products do, so this stays in the logits' type.
    # A probability near 1 has too few digits there, and is taken from the sum of the others.
    probs = torch.softmax(logits, -1, out=logits)
    picked = probs.gather(1, targets).float()
    others = probs.scatter_(1, targets, 0).sum(-1, keepdim=True).float()
    return probs, torch.where(picked < 0.5, picked.clamp(min=1e-38).log(), (-others).log1p())


kernels: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {"softmax": softmax_}


def compile_head(on: bool = True) -> None:
    kernels["softmax"] = torch.compile(softmax_) if on else softmax_


def chunk_rows(x: Tensor, n_ids: int) -> int:
    if x.is_cpu:
        return max(CPU_CHUNK // n_ids // 128 * 128, x.shape[1], 128)
    return max(GPU_CHUNK // n_ids, 1)


def chunked_logits(x: Tensor, weight: Tensor, n_ids: int) -> Iterator[tuple[slice, Tensor]]:
    size = chunk_rows(x, n_ids)
    buffer = x.new_empty(min(size, len(x)), len(weight))
    for start in range(0, len(x), size):
        logits = torch.mm(x[start : start + size], weight.T, out=buffer[: len(x) - start])
        if len(weight) > n_ids:
            logits[:, n_ids:] = -torch.inf
        yield slice(start, start + size), logits


def product_weight(weight: Tensor) -> Tensor:
    """The head in autocast's type, with the vocabulary padded to the multiple of 64 that tensor cores want."""
    device, n_ids = weight.device.type, len(weight)
    casting, padding = torch.is_autocast_enabled(device), -n_ids % 64 if weight.is_cuda else 0
    if not casting:
        return F.pad(weight.detach(), (0, 0, 0, padding)) if padding else weight.detach()
    # Softmax ignores what all ids share. Left in, it would use up the few digits: GPT-2's logits are near -100.
    values = weight.detach()
    shared = values[:: n_ids // 512 + 1].mean(0)
    product = values.new_zeros(n_ids + padding, values.shape[1], dtype=torch.get_autocast_dtype(device))
    size = n_ids if weight.is_cuda else 1024
    for part, out in zip(values.split(size), product[:n_ids].split(size), strict=True):
        torch.sub(part, shared, out=out)
    return product


def product_inputs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = product_weight(weight)
    return x.to(weight.dtype), weight


def losses_and_gradients(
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
    headroom = 256 if x.dtype == torch.float16 else 1  # a sum over many rows could overflow, and no scaler reaches it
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
                share = probs.T @ (x[rows] * (scale[rows] / headroom)).to(x.dtype)
                grad_weight = share.float() if grad_weight is None else grad_weight.add_(share)
    if grad_weight is not None and headroom > 1:
        grad_weight *= headroom
    return losses[:, 0], grad_x, None if grad_weight is None else grad_weight[:n_ids]


class SummedLoss(torch.autograd.Function):
    """The gradients are made in the forward pass, which spares computing the logits twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, *options: Any) -> Tensor:
        losses, *ctx.grads = losses_and_gradients(*product_inputs(x, weight), len(weight), targets, weights, *options)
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
        return -losses_and_gradients(x, weight, ctx.n_ids, targets, targets, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets = ctx.saved_tensors
        return *losses_and_gradients(x, weight, ctx.n_ids, targets, -upstream, ctx.needs_input_grad[:2])[1:], None


def unfused_losses(
    logits: Logits,
    n_ids: int,
    x: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    teacher: tuple[Tensor, Logits] | None = None,
    kd_coef: float = 0.0,
) -> Tensor:
    """Each row's loss (N,) through any `logits`. Of several chunks, each is computed again in the backward pass."""

    def losses(rows: slice) -> Tensor:
        logprobs = (logits(x[rows]).float() / temperature).log_softmax(-1)
        cross_entropy = F.nll_loss(logprobs, targets[rows], reduction="none")
        if teacher is None:
            return cross_entropy
        with torch.no_grad():
            soft = teacher[1](teacher[0][rows])[:, : logprobs.shape[1]].float().log_softmax(-1)
        kl = F.kl_div(logprobs, soft, reduction="none", log_target=True).sum(-1)
        return (1 - kd_coef) * cross_entropy + kd_coef * kl

    size = chunk_rows(x, n_ids)
    if len(x) <= size:
        return losses(slice(None))
    chunks = [slice(start, start + size) for start in range(0, len(x), size)]
    return torch.cat([checkpoint(losses, rows, use_reentrant=False) for rows in chunks])


def head_loss(
    logits: Logits,
    n_ids: int,
    x: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    teacher: tuple[Tensor, Logits | Tensor] | None = None,
    kd_coef: float = 0.0,
) -> Tensor:
    """The weighted sum of the cross-entropies of `logits(x)`, for x (N, C).

    A `teacher` is its own hidden states, and its `logits` or head; `kd_coef` of each row's loss is then the KL from it.
    """
    weights = torch.ones(len(x), device=x.device) if weights is None else weights
    weight = plain_weight(logits, x)
    fused_teacher = unfused_teacher = None
    if teacher is not None:
        hidden, head = teacher
        head = partial(project, head) if isinstance(head, Tensor) else head
        unfused_teacher = (hidden, head)
        their_weight = plain_weight(head, hidden)
        if weight is None or their_weight is None:
            weight = None
        else:
            fused_teacher = product_inputs(hidden, their_weight[: len(weight)])
    if weight is None:
        return (unfused_losses(logits, n_ids, x, targets, 1.0, unfused_teacher, kd_coef) * weights).sum()
    wanted = tuple(torch.is_grad_enabled() and t.requires_grad for t in (x, weight))
    return SummedLoss.apply(x, weight, targets, weights, wanted, fused_teacher, kd_coef)


def project(weight: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, weight)


def head_logprobs(logits: Logits, n_ids: int, x: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability (N,) of each target."""
    weight = plain_weight(logits, x)
    if weight is None:
        return -unfused_losses(logits, n_ids, x, targets, temperature)
    return LogProbs.apply(x / temperature, weight, targets)


def sampling_head(logits: Logits, hidden: Tensor) -> Logits:
    """`logits`, for many calls on states like `hidden`: a plain head is cast only once. All ids may shift alike."""
    weight = plain_weight(logits, hidden)
    if weight is None:
        return logits
    product = product_weight(weight)
    return lambda x: (x.to(product.dtype) @ product.T)[:, : len(weight)]
