"""Looking inside a run: norms for each layer, the largest attention logit, a profiler's trace, and TensorBoard.

They hang on hooks of the optimiser and the model, and change none of the run's numbers.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from engine.sharding import reshard, whole
from metrics import Log
from model import attend
from optim import Strategy
from speedups import eagerly
from utils import autocast, gather, rank, replacing, require, say

WARM_UP = 3  # steps of a launch that a trace leaves out, as they compile and allocate


def will_log(log: Log) -> bool:
    """After the update that is under way."""
    step = log.state.step + 1
    return step % log.cfg.log_interval == 0 or step == log.cfg.max_iters


def log_layer_norms(log: Log, strategy: Strategy) -> None:
    """The norm of the clipped gradient, of the weights and of their last update, for each block and each other part."""
    copies: list = []

    @strategy.optimizer.register_step_pre_hook
    def copy_weights(*_: Any) -> None:
        for name, weight in strategy.model.named_parameters() if will_log(log) else ():
            if weight.requires_grad:
                copies.append((name, weight, weight.detach().clone()))

    @strategy.optimizer.register_step_post_hook
    def measure(*_: Any) -> None:
        squares: dict = defaultdict(float)
        for name, weight, before in copies:
            layer, now = re.split(r"\.(?!\d)", name)[0], weight.detach()
            grad = 0 * now if weight.grad is None else weight.grad.to_dense()
            for kind, values in {"grad": grad, "weight": now, "update": now - before}.items():
                squares[f"{kind}_norm/{layer}"] += whole(values.float().square().sum())
        if squares:
            log.add({name: total**0.5 for name, total in squares.items()})
        copies.clear()


def log_attention_logit(log: Log, strategy: Strategy) -> None:
    """Fused attention never shows its logits, so each rank's last micro-batch is run once more, after the update."""
    model = strategy.model
    inputs: list = []
    largest: list[float] = []

    def note_inputs(_: Any, *given: Any) -> None:
        if model.training:
            inputs[:] = given

    def watched(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
        if mask is None or isinstance(mask, Tensor):  # any other mask calls this again, for its documents
            largest.append(largest_logit(q, k, mask))
        return attend(q, k, v, mask, dropout)

    @strategy.optimizer.register_step_post_hook
    def measure(*_: Any) -> None:
        if will_log(log):
            arguments, keywords = inputs
            device = (arguments[0] if arguments else keywords["ids"]).device
            with patch("model.attend", watched), eagerly(), torch.no_grad(), autocast(device, log.cfg.dtype):
                model.eval()(*arguments, **keywords)
            reshard(model.train())
            log.add({"max_attention_logit": max(gather(max(largest, default=-torch.inf)))})
            largest.clear()

    model.register_forward_pre_hook(note_inputs, with_kwargs=True, prepend=True)


def largest_logit(q: Tensor, k: Tensor, mask: Tensor | None) -> float:
    """Among the pairs that may attend, a head at a time."""
    _, H, T, D = q.shape
    allowed = q.new_ones(T, T).tril().bool() if mask is None else mask[:, 0]
    logits = (q[:, head] @ k[:, head * k.shape[1] // H].mT for head in range(H))
    return max(part.where(allowed, -torch.inf).max().item() for part in logits) / D**0.5


def tracer(path: Path, log: Log, strategy: Strategy) -> Callable:
    """A listener that traces rank 0's steps, for a viewer of Chrome's traces such as Perfetto."""
    state, steps, tracing = log.state, log.cfg.profile_steps, ExitStack()
    start = max(state.step, min(state.step + WARM_UP, log.cfg.max_iters - steps))

    def save(profiler: Any) -> None:
        with replacing(path) as temporary:
            profiler.export_chrome_trace(str(temporary))
        order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        say(profiler.key_averages().table(order, row_limit=20) + f"wrote {path}")

    def after(step: int) -> None:
        if step == start:
            tracing.enter_context(torch.profiler.profile(on_trace_ready=save))
        elif step == start + steps:
            tracing.close()

    def listen(event: str, row: dict) -> None:
        if event != "row":
            after(state.step if event == "start" else start + steps)

    strategy.optimizer.register_step_post_hook(lambda *_: after(state.step + 1))
    return listen


def board(folder: Path, step: int) -> Callable:
    """A listener that sends the log's rows to TensorBoard."""
    require("tensorboard")
    writer: Any = None

    def listen(event: str, row: dict) -> None:
        nonlocal writer
        if event == "start":  # later steps will be made again
            writer = require("torch.utils.tensorboard:SummaryWriter")(folder, purge_step=step)
        elif event == "close":
            writer.close()
        else:
            for name in row.keys() - {"iter"}:
                writer.add_scalar(name, row[name], row["iter"])

    return listen


def add_probes(log: Log, strategy: Strategy) -> None:
    cfg, folder = log.cfg, log.path.parent
    if cfg.log_layers:
        log_layer_norms(log, strategy)
    if cfg.log_attention:
        log_attention_logit(log, strategy)
    if cfg.profile_steps and rank() == 0:
        log.listeners["the trace"] = tracer(folder / "trace.json", log, strategy)
    if cfg.tensorboard and rank() == 0:
        log.listeners["TensorBoard"] = board(folder / "tensorboard", log.state.step)
