"""Looking inside a run: norms for each layer, the largest attention logit, a profiler's trace, and TensorBoard.

They hang on hooks of the optimiser and the model, and change none of the run's numbers.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer

import model as model_file
from checkpoint import State
from engine.sharding import local, reshard, saved_here
from metrics import Log
from optim import Strategy
from speedups import eagerly
from utils import autocast, gather, rank, replacing, require, say, sum_over_ranks

WARM_UP = 3  # steps of a launch that a trace leaves out, as they compile and allocate


def will_log(log: Log) -> bool:
    """After the update that is under way."""
    return (log.state.step + 1) % log.cfg.log_interval == 0 or log.state.step + 1 == log.cfg.max_iters


class LayerNorms:
    """The norm of the clipped gradient, of the weights and of their last update, for each block and each other part."""

    def __init__(self, log: Log, strategy: Strategy) -> None:
        self.log, self.model = log, strategy.model
        self.before: dict[str, Tensor] = {}
        strategy.optimizer.register_step_pre_hook(self.copy_weights)
        strategy.optimizer.register_step_post_hook(self.measure)

    def copy_weights(self, *_: Any) -> None:
        if will_log(self.log):
            trained = ((name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad)
            self.before = {name: local(weight).detach().clone() for name, weight in trained}

    def measure(self, *_: Any) -> None:
        squares: dict[str, float] = defaultdict(float)
        for name, before in self.before.items():
            weight = self.model.get_parameter(name)
            grad = before[:0] if weight.grad is None else weight.grad
            now = local(weight).detach()
            parts = {"grad": grad.coalesce().values() if grad.is_sparse else local(grad), "weight": now}
            layer = re.split(r"\.(?!\d)", name)[0]
            for kind, values in (parts | {"update": now - before}).items():
                squares[f"{kind}_norm/{layer}"] += values.float().square().sum().item() if saved_here(weight) else 0
        if squares:
            totals = sum_over_ranks(*squares.values())
            self.log.add({name: total**0.5 for name, total in zip(squares, totals, strict=True)})
        self.before = {}


class AttentionLogit:
    """Fused attention never shows its logits, so each rank's last micro-batch is run once more, after the update."""

    def __init__(self, log: Log, strategy: Strategy) -> None:
        self.log, self.model = log, strategy.model
        self.inputs: tuple[Any, Any] | None = None
        self.model.register_forward_pre_hook(self.note_inputs, with_kwargs=True, prepend=True)
        strategy.optimizer.register_step_post_hook(self.measure)

    def note_inputs(self, model: Any, arguments: Any, keywords: Any) -> None:
        if model.training and torch.is_grad_enabled() and will_log(self.log):
            self.inputs = (arguments, keywords)

    @torch.no_grad()
    def measure(self, *_: Any) -> None:
        if self.inputs is None:
            return
        (arguments, keywords), self.inputs = self.inputs, None
        largest, attend = [-torch.inf], model_file.attend

        def watched(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
            if mask is None or isinstance(mask, Tensor):  # any other mask calls this again, for its documents
                largest.append(largest_logit(q, k, mask))
            return attend(q, k, v, mask, dropout)

        device = (arguments[0] if arguments else keywords["ids"]).device
        self.model.eval()
        with patch.object(model_file, "attend", watched), eagerly(), autocast(device, self.log.cfg.dtype):
            self.model(*arguments, **keywords)
        reshard(self.model)
        self.model.train()
        self.log.add({"max_attention_logit": max(gather(max(largest)))})


def largest_logit(q: Tensor, k: Tensor, mask: Tensor | None) -> float:
    """Among the pairs that may attend, a head at a time."""
    length, heads = q.shape[2], q.shape[1]
    allowed = torch.ones(length, length, dtype=torch.bool, device=q.device).tril() if mask is None else mask[:, 0]
    logits = (q[:, head] @ k[:, head * k.shape[1] // heads].mT for head in range(heads))
    return max(part.masked_fill(~allowed, -torch.inf).max().item() for part in logits) * q.shape[3] ** -0.5


class Trace:
    """Rank 0's steps, for a viewer of Chrome's traces such as Perfetto."""

    def __init__(self, optimizer: Optimizer, state: State, steps: int, last_step: int, path: Path) -> None:
        self.state, self.path = state, path
        self.start = max(state.step, min(state.step + WARM_UP, last_step - steps))
        self.end = self.start + steps
        self.profiler: Any = None
        optimizer.register_step_post_hook(lambda *_: self.after(self.state.step + 1))

    def __call__(self, event: str, row: dict) -> None:
        if event != "row":
            self.after(self.state.step if event == "start" else self.end)

    def after(self, step: int) -> None:
        if step == self.start:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        elif step >= self.end and self.profiler:
            profiler, self.profiler = self.profiler, None
            profiler.stop()
            with replacing(self.path) as scratch:
                profiler.export_chrome_trace(str(scratch))
            say(f"wrote {self.path}")


class Board:
    """Sends the log's rows to TensorBoard."""

    def __init__(self, folder: Path, step: int) -> None:
        self.folder, self.step = folder, step
        require("tensorboard")

    def __call__(self, event: str, row: dict) -> None:
        if event == "start":  # later steps will be made again
            self.writer = require("torch.utils.tensorboard:SummaryWriter")(self.folder, purge_step=self.step)
        elif event == "close":
            self.writer.close()
        else:
            for name in row.keys() - {"iter"}:
                self.writer.add_scalar(name, row[name], row["iter"])


def add_probes(folder: Path, log: Log, strategy: Strategy) -> None:
    cfg = log.cfg
    if cfg.log_layers:
        LayerNorms(log, strategy)
    if cfg.log_attention:
        AttentionLogit(log, strategy)
    if cfg.profile_steps and rank() == 0:
        trace = Trace(strategy.optimizer, log.state, cfg.profile_steps, cfg.max_iters, folder / "trace.json")
        log.listeners["the trace"] = trace
    if cfg.tensorboard and rank() == 0:
        log.listeners["TensorBoard"] = Board(folder / "tensorboard", log.state.step)
