"""What this machine can do, and what a run will ask of it."""

import ctypes
import importlib.util
import math
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from engine.checkpoint import State
from model import Model
from trainer_config import TrainerConfig, TrainingConfig
from utils import UserError, say, world_size

# Dense half-precision TFLOP/s, from NVIDIA's data sheets. Other devices are measured.
KNOWN_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
COMPILE_PAYS_AFTER = 600  # seconds of training on a CPU; compiling takes about a minute


def tune(device: torch.device, sharded: bool = False) -> None:
    """Process-wide settings that trade memory for speed."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default each large tensor is fetched from the kernel and handed back, and page faults take much of a step.
        # But whoever shards is short of memory, and the gathered blocks that are kept would undo the saving.
        keep = 1 << (20 if sharded else 30)
        for option, value in ((-1, keep), (-3, keep), (1, 0)):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MXFAST
            ctypes.CDLL(None).mallopt(option, value)


def peak_flops(device: torch.device, dtype: str) -> float:
    if device.type == "cuda" and dtype != "float32":
        for name, teraflops in KNOWN_PEAKS.items():
            if name in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    size, best = 768 if device.type == "cpu" else 4096, math.inf
    x = torch.ones(size, size, device=device, dtype=getattr(torch, dtype.removeprefix("pure_")))
    for _ in range(4):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def working_params(model: Model) -> int:
    """The weights that one token is multiplied by: shared blocks count each time, and idle experts do not."""
    arch = model.arch
    share = {True: arch.experts_per_token / (arch.n_expert or 1), False: 1}
    block = sum(p.numel() * share[".experts." in name] for name, p in model.layers[0].named_parameters())
    return int(block * arch.n_layer) + (0 if arch.reward_head else arch.vocab_size * arch.n_embd)


def flops_per_token(model: Model, block_size: int) -> int:
    """Forward and backward, counted as in the PaLM paper's appendix B."""
    arch = model.arch
    return 6 * working_params(model) + 12 * arch.n_layer * arch.n_head * arch.head_width * block_size


class Speedometer:
    """Progress, and the speed since the last reading."""

    def __init__(self, model: Model, block_size: int, device: torch.device, dtype: str, state: State) -> None:
        self.full_speed = peak_flops(device, dtype) * world_size() / flops_per_token(model, block_size)
        self.tokens, self.seconds = state.tokens, state.seconds

    def read(self, state: State) -> dict[str, float]:
        speed = (state.tokens - self.tokens) / (state.seconds - self.seconds)
        self.tokens, self.seconds = state.tokens, state.seconds
        return {"tokens": state.tokens, "seconds": state.seconds, "tokens_per_s": speed, "mfu": speed / self.full_speed}


def settle_budget(
    cfg: TrainingConfig, model: Model, state: State, rows_per_epoch: float, tokens_per_row: float
) -> None:
    """Turn a budget in epochs or tokens into `max_iters`. Earlier steps may have had another size."""
    tokens = cfg.max_tokens or (cfg.tokens_per_param or 0) * working_params(model)
    if rows := (cfg.epochs or 0) * rows_per_epoch or tokens / tokens_per_row:
        cfg.max_iters = state.step + max(0, math.ceil((math.ceil(rows) - state.rows) / cfg.rows_per_step))


def memory_needed(model: Model, config: TrainerConfig, dtype: str) -> dict[str, float]:
    """A rough count of the bytes on one rank's device."""
    cfg, arch, strategy, ranks = config.training, model.arch, config.parallel.strategy, world_size()
    word, half = 2 if dtype == "pure_bfloat16" else 4, 4 if dtype == "float32" else 2
    total, trained = (sum(p.numel() for p in model.parameters() if p.requires_grad or every) for every in (True, False))
    shards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if strategy == "hybrid" else ranks
    sharded = 0 if config.parallel.offload else 1 / shards if config.parallel.sharded else 1
    moments = {"adamw": 2, "adafactor": 0, "muon": 1.5}.get(cfg.optimizer, 1)
    tokens = min(cfg.batch_size, math.ceil(cfg.rows_per_step / ranks)) * cfg.block_size
    mlp = arch.mlp_width * (3 if arch.mlp == "swiglu" else 2) * (arch.experts_per_token if arch.n_expert else 1)
    block = tokens * (arch.n_embd * (2 * word + 10 * half) + mlp * half)
    kept = tokens * arch.n_embd * word if config.parallel.activation_checkpointing else block
    return {
        "weights": total * word * (sharded + (strategy == "zero2")),
        "gradients": trained * word * sharded,
        "optimiser": trained * word * moments * (1 / ranks if strategy == "zero1" else sharded),
        "activations": kept * arch.n_layer + block + arch.vocab_size * arch.n_embd * (4 + 2 * half),
    }


def less_memory(config: TrainerConfig, weights_fit: bool = True) -> str:
    """What is left to try. The smaller batch keeps the size of a step, so it is the same run."""
    cfg, parallel = config.training, config.parallel
    size = next((size for size in range(cfg.batch_size // 2, 0, -1) if cfg.rows_per_step % size == 0), 0)
    ways = {
        f"batch_size={size} gradient_accumulation_steps={cfg.rows_per_step // (size or 1)}": size and weights_fit,
        "activation_checkpointing=true": weights_fit and not parallel.activation_checkpointing,
        "strategy=zero3 on several GPUs": parallel.strategy != "zero3",
        "offload=true": parallel.sharded and not parallel.offload,
        "a smaller depth" + " or block_size" * weights_fit: True,
    }
    return "try " + "; or ".join(way for way, helps in ways.items() if helps)


def announce(
    model: Model, config: TrainerConfig, device: torch.device, dtype: str, rows: int, tokens_per_row: float
) -> None:
    cfg, memory = config.training, memory_needed(model, config, dtype)
    tokens = rows * tokens_per_row
    say(
        f"{model.arch.arch} {model.arch.n_layer} x {model.arch.n_embd}, {sum(p.numel() for p in model.parameters()):,} "
        f"parameters; {rows // cfg.rows_per_step:,} steps "
        f"and {tokens:,.0f} tokens to go; {world_size()} x {device.type}, {dtype}"
    )
    if cfg.dry_run:
        parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in memory.items())
        say(f"memory per rank: about {sum(memory.values()) / 1e9:.2f} GB ({parts})")
        peak = peak_flops(device, dtype)
        seconds = tokens * flops_per_token(model, cfg.block_size) / (peak * world_size())
        say(
            f"time: about {duration(seconds / 0.5)} to {duration(seconds / 0.15)} "
            f"(50% to 15% of {peak / 1e12:.2f} TFLOP/s per rank)"
        )
    capacity: float
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf
    if sum(memory.values()) > capacity:  # the system may kill a CPU run without a word, so say it now
        advice = less_memory(config, weights_fit=sum(memory.values()) - memory["activations"] < capacity)
        say(f"warning: this needs about {sum(memory.values()) / 1e9:.0f} GB of {capacity / 1e9:.0f}; {advice}")


def duration(seconds: float) -> str:
    unit, size = next(
        pair for pair in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 0)) if seconds >= 2 * pair[1]
    )
    return f"{seconds / (size or 1):.0f} {unit}"


@contextmanager
def explain_failures(config: TrainerConfig) -> Iterator[None]:
    """Two failures come from the machine and not from a bug, so they get one line too."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in ("out of memory", "can't allocate memory")):
            raise UserError(f"out of memory; {less_memory(config)}") from None
        if "gloo" in str(error) or isinstance(error, torch.distributed.DistError):
            raise UserError(
                f"lost contact with another rank ({str(error)[-160:]}); go on with init_from=resume"
            ) from None
        raise


def should_compile(model: Model, config: TrainerConfig, device: torch.device) -> bool:
    cfg = config.training
    if cfg.compile == "auto":
        # Decided from the config alone, so that every rank and every resume decides alike.
        seconds = cfg.max_iters * cfg.rows_per_step * cfg.block_size * flops_per_token(model, cfg.block_size) / 1e11
        fixed_shapes = cfg.objective == "pretrain" and not model.arch.n_expert and not config.adapter.quantize
        if (
            cfg.eval_only
            or not fixed_shapes
            or not (device.type == "cuda" or (device.type == "cpu" and seconds > COMPILE_PAYS_AFTER))
        ):
            return False
    elif not cfg.compile:
        return False
    variable, default = (
        ("CC", "gcc") if device.type == "cuda" else ("CXX", "clang++" if sys.platform == "darwin" else "g++")
    )
    compiler = os.environ.get(variable, default)
    lack = None if shutil.which(compiler) else f"the compiler {compiler}"
    if device.type == "cuda" and not (
        importlib.util.find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 7
    ):
        lack = "triton and a GPU that it supports"
    if lack and cfg.compile is True:
        raise UserError(f"compile=true needs {lack}; install that, or set compile=false")
    if lack:
        say(f"warning: compiling needs {lack}, so this runs eagerly")
    elif cfg.compile == "auto":
        importlib.import_module("torch._dynamo").config.suppress_errors = True  # a failure is logged; it runs eagerly
    return not lack


def eagerly() -> AbstractContextManager[Any]:
    """Evaluation and sampling are short and change shape often: compiling them again would not pay."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
