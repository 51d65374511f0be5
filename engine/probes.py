"""Looking inside a run: norms for each layer, the largest attention logit, and a profiler's trace.

They hang on hooks of the optimiser and the model, and change none of the run's numbers.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer

import model as model_file
from engine.checkpoint import State
from engine.compiling import eagerly
from engine.hardware import autocast
from engine.sharding import reshard, saved_here
from engine.torch_private import local, sparse_parts
from model import Model
from storage.atomic import replacing
from trainer_config import TrainingConfig
from utils import gather, rank, say, sum_over_ranks

WARM_UP = 3  # steps of a launch that a trace leaves out, as they compile and allocate


class Probe:
    """The log calls `read` before it writes a line, and `close` at the end."""

    def read(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass


class LayerNorms(Probe):
    """The norm of the clipped gradient, of the weights and of their last update, for each block and each other part."""

    def __init__(self, model: Model, optimizer: Optimizer, will_log: Callable[[], bool]) -> None:
        self.model, self.will_log = model, will_log
        self.before: dict[str, Tensor] = {}
        self.norms: dict[str, float] = {}
        optimizer.register_step_pre_hook(self.copy_weights)
        optimizer.register_step_post_hook(self.measure)

    def copy_weights(self, *_: Any) -> None:
        if self.will_log():
            trained = ((name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad)
            self.before = {name: local(weight).detach().clone() for name, weight in trained}

    def measure(self, *_: Any) -> None:
        squares: dict[str, float] = defaultdict(float)
        for name, before in self.before.items():
            weight = self.model.get_parameter(name)
            grad = before[:0] if weight.grad is None else weight.grad
            now = local(weight).detach()
            parts = {"grad": sparse_parts(grad)[1] if grad.is_sparse else local(grad), "weight": now}
            layer = re.split(r"\.(?!\d)", name)[0]
            for kind, values in (parts | {"update": now - before}).items():
                squares[f"{kind}_norm/{layer}"] += values.float().square().sum().item() if saved_here(weight) else 0
        if squares:
            totals = sum_over_ranks(*squares.values())
            self.norms = {name: total**0.5 for name, total in zip(squares, totals, strict=True)}
        self.before = {}

    def read(self) -> dict[str, float]:
        norms, self.norms = self.norms, {}
        return norms


class AttentionLogit(Probe):
    """Fused attention never shows its logits, so each rank's last micro-batch is run once more, after the update."""

    def __init__(self, model: Model, will_log: Callable[[], bool], dtype: str) -> None:
        self.model, self.will_log, self.dtype = model, will_log, dtype
        self.inputs: tuple[Any, Any] | None = None
        model.register_forward_pre_hook(self.note_inputs, with_kwargs=True, prepend=True)

    def note_inputs(self, model: Any, arguments: Any, keywords: Any) -> None:
        if model.training and torch.is_grad_enabled() and self.will_log():
            self.inputs = (arguments, keywords)

    @torch.no_grad()
    def read(self) -> dict[str, float]:
        if self.inputs is None:
            return {}
        (arguments, keywords), self.inputs = self.inputs, None
        largest, attend = [-torch.inf], model_file.attend

        def watched(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
            if mask is None or isinstance(mask, Tensor):  # any other mask calls this again, for its documents
                largest.append(largest_logit(q, k, mask))
            return attend(q, k, v, mask, dropout)

        device = (arguments[0] if arguments else keywords["ids"]).device
        self.model.eval()
        with patch.object(model_file, "attend", watched), eagerly(), autocast(device, self.dtype):
            self.model(*arguments, **keywords)
        reshard(self.model)
        self.model.train()
        return {"max_attention_logit": max(gather(max(largest)))}


def largest_logit(q: Tensor, k: Tensor, mask: Tensor | None) -> float:
    """Among the pairs that may attend, a head at a time."""
    length, heads = q.shape[2], q.shape[1]
    allowed = torch.ones(length, length, dtype=torch.bool, device=q.device).tril() if mask is None else mask[:, 0]
    logits = (q[:, head] @ k[:, head * k.shape[1] // heads].mT for head in range(heads))
    return max(part.masked_fill(~allowed, -torch.inf).max().item() for part in logits) * q.shape[3] ** -0.5


class Trace(Probe):
    """Rank 0's steps, for a viewer of Chrome's traces such as Perfetto."""

    def __init__(self, optimizer: Optimizer, state: State, steps: int, last_step: int, path: Path) -> None:
        self.state, self.path = state, path
        self.start = max(state.step, min(state.step + WARM_UP, last_step - steps))
        self.end = self.start + steps
        self.profiler: Any = None
        optimizer.register_step_post_hook(lambda *_: self.after(self.state.step + 1))
        self.after(state.step)

    def after(self, step: int) -> None:
        if step >= self.end:
            self.close()
        elif step >= self.start and self.profiler is None:
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def close(self) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is not None:
            profiler.stop()
            with replacing(self.path) as scratch:
                profiler.export_chrome_trace(str(scratch))
            say(f"wrote {self.path}")


def attach_probes(cfg: TrainingConfig, model: Model, optimizer: Optimizer, state: State, folder: Path) -> list[Probe]:
    def will_log() -> bool:
        return (state.step + 1) % cfg.log_interval == 0 or state.step + 1 == cfg.max_iters

    probes: list[Probe] = []
    if cfg.log_layers:
        probes.append(LayerNorms(model, optimizer, will_log))
    if cfg.log_attention:
        probes.append(AttentionLogit(model, will_log, cfg.dtype))
    if cfg.profile_steps and rank() == 0:
        probes.append(Trace(optimizer, state, cfg.profile_steps, cfg.max_iters, folder / "trace.json"))
    return probes
