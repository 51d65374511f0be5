"""Whether a run uses torch.compile."""

import importlib.util
import os
import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from engine.speed import flops_per_token
from engine.torch_private import compiler_is_loaded, run_eagerly_if_compiling_fails
from model import Model
from trainer_config import TrainingConfig
from utils import UserError, say

COMPILE_PAYS_AFTER = 600  # seconds of training on a CPU; compiling takes about a minute
CPU_FLOPS = 1e11  # a guess, not a measurement, so that every rank and every resume decides alike


def should_compile(model: Model, cfg: TrainingConfig, device: torch.device, fixed_shapes: bool) -> bool:
    """`auto` compiles where it pays: on a GPU or for a long run, if every batch has the same shape."""
    if cfg.compile is False:
        return False
    if cfg.compile == "auto":
        tokens = cfg.max_iters * cfg.rows_per_step * cfg.block_size
        seconds = tokens * flops_per_token(model, cfg.block_size) / CPU_FLOPS
        pays = device.type == "cuda" or (device.type == "cpu" and seconds > COMPILE_PAYS_AFTER)
        if cfg.eval_only or not fixed_shapes or not pays:
            return False
    if lack := missing_tool(device):
        if cfg.compile is True:
            raise UserError(f"compile=true needs {lack}; install that, or set compile=false")
        say(f"warning: compiling needs {lack}, so this runs eagerly")
        return False
    if cfg.compile == "auto":
        run_eagerly_if_compiling_fails()
    return True


def missing_tool(device: torch.device) -> str | None:
    if device.type == "cuda":
        if not importlib.util.find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 7:
            return "triton and a GPU that it supports"
        compiler = os.environ.get("CC", "gcc")
    else:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(compiler) else f"the compiler {compiler}"


def eagerly() -> AbstractContextManager[Any]:
    """Evaluation and sampling are short and change shape often: compiling them again would not pay."""
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()
