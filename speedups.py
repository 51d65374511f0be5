"""What a GPU, or a long run on a CPU, adds: a card for each rank, pinned copies, TF32, cuDNN and torch.compile."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_map

from data.order import Batch
from trainer_config import TrainingConfig
from utils import UserError, require, warn, world_size

# Dense half-precision TFLOP/s, from NVIDIA's data sheets. Other devices are measured.
KNOWN_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
GPU_IS_FASTER_BY = 20  # so many times longer must a run be for compiling to pay there


def pick_accelerator(name: str) -> torch.device:
    """The device that `name` stands for. Under torchrun, each of a node's ranks has its own GPU."""
    kinds = [kind for kind in ("cuda", "mps", "cpu") if getattr(torch, kind).is_available()]
    if kinds[0] == "mps" and world_size() > 1:  # ranks cannot share Apple's GPU
        kinds.reverse()
    device = torch.device(kinds[0] if name == "auto" else name)
    if device.type not in kinds:
        raise UserError(f"device={name}, but torch finds no such device here; use device=auto")
    if device.type != "cuda":
        return device
    if (index := int(os.getenv("LOCAL_RANK", device.index or 0))) >= torch.cuda.device_count():
        raise UserError(f"there is no GPU {index}; start fewer ranks")
    return torch.device("cuda", index)


def native_dtype(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"


def tune_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # until `speed_up` knows that the shapes are fixed


def known_peak(device: torch.device, dtype: str) -> float | None:
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in KNOWN_PEAKS.items() if card in name and dtype != "float32"), None)


def send(batch: Batch, device: torch.device) -> Batch:
    """From pinned memory, the host need not wait for the copy."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    return Batch(tree_map(move, batch.inputs), batch.count, batch.tokens, tree_map(move, batch.extra))


def speed_up(task: Any, cfg: TrainingConfig, length: float) -> None:
    """`length` is the run's, in those that just repay compiling on a CPU."""
    model, on_gpu = task.model, task.device.type == "cuda"
    task.eagerly = eagerly
    if on_gpu:
        torch.set_float32_matmul_precision("high")  # TF32
        # The fastest on new GPUs, but it plans anew for each shape.
        torch.backends.cuda.enable_cudnn_sdp(task.fixed_shapes and not task.config.mask_documents)
    in_turn = model.arch.n_expert and not (on_gpu and require("engine.kernel_checks:check_grouped")(task))
    has_time = (cfg.max_minutes or 10) >= (2 if on_gpu else 10)
    is_long = length > (GPU_IS_FASTER_BY if on_gpu else 1) and has_time and task.device.type != "mps"
    pays = is_long and task.fixed_shapes and not in_turn  # experts that run in turn have ever new shapes
    if model.arch.transformers or not (pays if cfg.compile == "auto" else cfg.compile):
        return
    if lack := missing_tool(task.device):
        if cfg.compile is True:
            raise UserError(f"compile=true needs {lack}; install that, or set compile=false")
        return warn(f"compiling needs {lack}, so this runs eagerly")

    dynamo = require("torch._dynamo:config")
    dynamo.suppress_errors = cfg.compile == "auto"
    dynamo.recompile_limit = 32  # conversations come in a few lengths (see data/batch.py), each with its own graph
    dynamo.optimize_ddp = False  # compiling by blocks already lets DDP overlap
    # Left to the first backward pass, a failure could no longer fall back.
    require("torch._functorch.config").force_non_lazy_backward_lowering = cfg.compile == "auto"
    logging.getLogger("torch._dynamo.convert_frame").filters = [FallBackNotice()]
    for block in model.layers:  # in place, so no name changes; all blocks share one compiled graph
        block.compile(dynamic=None if task.fixed_shapes else False)
    model.chunk_loss = torch.compile(model.chunk_loss)
    # On a CPU the embedding stays eager, where its sums have a fixed order. The compiler makes no sparse gradients.
    if on_gpu and not (model.embed_ngrams and model.embed_ngrams.sparse):
        model.embed = torch.compile(model.embed)
    if on_gpu and (task.config.mask_documents or not task.fixed_shapes):
        require("engine.kernel_checks:check_flex")(model.arch, task.device, task.dtype)


def missing_tool(device: torch.device) -> str | None:
    if device.type == "cuda":
        if not find_spec("triton") or torch.cuda.get_device_capability(device)[0] < 7:
            return "triton and a GPU that it supports"
        compiler = os.getenv("CC", "gcc")
    else:
        compiler = os.getenv("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(compiler) else f"the compiler {compiler}"


class FallBackNotice(logging.Filter):
    """In place of the compiler's pages of log, says once that some code now runs eagerly, and why."""

    said = False

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if "WON'T CONVERT" not in text and "hit config." not in text:
            return True
        if not self.said:
            cause = " ".join(str(record.exc_info and record.exc_info[1] or text).split())[:300]
            warn(
                f"compiling failed, so that part runs eagerly and slower ({cause}); compile=true shows all of an error"
            )
        self.said = True
        return False


@contextmanager
def eagerly() -> Iterator[None]:
    """Evaluation and sampling are short and change shape often: neither compiling nor cuDNN's planning would pay."""
    planning = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(planning)
