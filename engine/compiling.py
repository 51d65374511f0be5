"""Whether a run uses torch.compile."""

import importlib.util
import logging
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from engine.speed import flops_per_token
from engine.torch_private import compiler_is_loaded, watch_compiler
from layers.head import compile_head
from layers.trust import trusted
from model import Model
from trainer_config import TrainingConfig
from utils import UserError, say, warn

COMPILE_PAYS_AFTER = 600  # seconds of training on a CPU, and a fifth of that on a GPU; compiling takes about a minute
# Guesses, not measurements, so that every rank and every resume decides alike.
CPU_FLOPS, GPU_FLOPS = 1e11, 1e14
GPU_SECONDS_PER_BLOCK = 1e-3  # to launch its kernels, which is what a small model waits for


def compiling_pays(model: Model, cfg: TrainingConfig, device: torch.device) -> bool:
    flops = cfg.max_iters * cfg.rows_per_step * cfg.block_size * flops_per_token(model, cfg.block_size)
    if model.arch.n_expert and "grouped" not in trusted:  # they then run in turn, on ever new shapes
        return False
    limit = 60 * (cfg.max_minutes or math.inf)
    if device.type != "cuda":
        return device.type == "cpu" and min(flops / CPU_FLOPS, limit) > COMPILE_PAYS_AFTER
    launches = cfg.max_iters * cfg.gradient_accumulation_steps * model.arch.n_layer * GPU_SECONDS_PER_BLOCK
    return min(max(flops / GPU_FLOPS, launches), limit) > COMPILE_PAYS_AFTER / 5


def should_compile(model: Model, cfg: TrainingConfig, device: torch.device, fixed_shapes: bool) -> bool:
    """`auto` compiles a run that is long enough to repay it, if every batch has the same shape."""
    if cfg.compile is False or model.arch.transformers:
        return False
    if cfg.compile == "auto" and (cfg.eval_only or not fixed_shapes or not compiling_pays(model, cfg, device)):
        return False
    if lack := missing_tool(device):
        if cfg.compile is True:
            raise UserError(f"compile=true needs {lack}; install that, or set compile=false")
        say(f"warning: compiling needs {lack}, so this runs eagerly")
        return False
    watch_compiler(FallBackNotice(), may_fall_back=cfg.compile == "auto")
    return True


def block_options(device: torch.device, fixed_shapes: bool) -> dict[str, Any]:
    """For compiling a block. Conversations come in a few lengths (see data/batch.py), each with a graph of its own."""
    options: dict[str, Any] = {"dynamic": None if fixed_shapes else False}
    if device.type == "cuda":
        from engine.fusion import compile_merged

        options["backend"] = compile_merged
    return options


def compile_the_rest(model: Model, device: torch.device, dtype: str, joins_documents: bool) -> None:
    """All but the blocks. On a CPU the embedding stays eager, where its sums have a fixed order."""
    compile_head()
    if device.type != "cuda":
        return
    if model.embed_ngrams is None or not model.embed_ngrams.sparse:  # the compiler makes no sparse gradients
        model.embed = torch.compile(model.embed)  # type: ignore[method-assign]
    normalise = model.norm.forward
    model.norm.forward = torch.compile(lambda x: normalise(x))  # the compiler starts in no code of torch's own
    if joins_documents:
        from engine.kernel_checks import check_flex

        check_flex(model.arch, device, dtype)


class FallBackNotice(logging.Filter):
    """In place of the compiler's pages of log, says once that some code now runs eagerly, and why."""

    said = False

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if record.levelno < logging.WARNING or not ("WON'T CONVERT" in text or "hit config." in text):
            return True
        if not self.said:
            error = record.exc_info and record.exc_info[1]
            cause = " ".join(str(error or text).split())[:300]
            warn(
                f"compiling failed, so that part runs eagerly and slower ({cause}); compile=true shows all of an error"
            )
        self.said = True
        return False


def missing_tool(device: torch.device) -> str | None:
    if device.type == "cuda":
        if not importlib.util.find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 7:
            return "triton and a GPU that it supports"
        compiler = os.environ.get("CC", "gcc")
    else:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(compiler) else f"the compiler {compiler}"


@contextmanager
def eagerly() -> Iterator[None]:
    """Evaluation and sampling are short and change shape often: neither compiling nor cuDNN's planning would pay."""
    planning = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext():
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(planning)
