"""What a run would ask of the machine: its memory and its time."""

import math
import os

import torch

from checkpoint import State
from engine.build import blank_model, freeze, multiplied_params
from engine.sharding import is_sharded
from metrics import peak_flops
from model import CPU_CHUNK, GPU_CHUNK, Model
from settings import Launch
from train import Task, plan
from trainer_config import TrainerConfig
from utils import say, world_size


def memory_needed(model: Model, config: TrainerConfig, dtype: str, on_cpu: bool) -> dict[str, float]:
    """A rough count of the bytes on one rank's device."""
    cfg, arch, strategy, ranks = config.training, model.arch, config.parallel.strategy, world_size()
    word = 2 if dtype == "pure_bfloat16" else 4  # bytes in a weight
    half = 4 if dtype == "float32" else 2  # and in an activation
    total = sum(map(torch.numel, model.parameters()))
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    share = 1.0  # of the weights that this device keeps
    if config.parallel.offload:
        share = 0.0
    elif strategy == "hybrid":
        share = 1 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    elif is_sharded(config):
        share = 1 / ranks
    gathered = 0  # bytes for each weight that zero2 keeps whole from the forward pass to the backward one
    if strategy == "zero2":
        gathered = 2 if "bfloat16" in dtype else 4
    moments = {"adamw": 2, "adafactor": 0, "muon": 1.5}.get(cfg.optimizer, 1)
    tokens = min(cfg.batch_size, math.ceil(cfg.rows_per_step / ranks)) * cfg.block_size
    mlp = arch.mlp_width * (3 if arch.mlp == "swiglu" else 2) * (arch.experts_per_token if arch.n_expert else 1)
    block = tokens * (arch.n_embd * (2 * word + 10 * half) + mlp * half)
    kept = tokens * arch.n_embd * word if config.parallel.activation_checkpointing else block
    logits = min(tokens * arch.vocab_size, CPU_CHUNK if on_cpu else GPU_CHUNK)
    head = arch.vocab_size * arch.n_embd * (4 + 2 * half) + logits * 12
    by_rows = model.embed_ngrams is not None and cfg.optimizer == "muon" and cfg.ngram_lr
    stateful = max(0, trained - arch.ngram_rows * arch.n_embd) if by_rows else trained
    return {
        "weights": total * (word * share + gathered),
        "gradients": trained * word * share,
        "optimiser": stateful * word * moments * (1 / ranks if strategy == "zero1" else share),
        "activations": kept * arch.n_layer + block + head,
    }


def capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else math.inf


def less_memory(config: TrainerConfig, weights_fit: bool) -> str:
    """What is left to try. The smaller batch keeps the size of a step, so it is the same run."""
    cfg, parallel = config.training, config.parallel
    ways = []
    if weights_fit and cfg.batch_size > 1:
        size = next(size for size in range(cfg.batch_size // 2, 0, -1) if cfg.rows_per_step % size == 0)
        ways.append(f"batch_size={size} gradient_accumulation_steps={cfg.rows_per_step // size}")
    if weights_fit and not parallel.activation_checkpointing:
        ways.append("activation_checkpointing=true")
    if parallel.strategy != "zero3":
        ways.append("strategy=zero3 on several GPUs")
    if is_sharded(config) and not parallel.offload:
        ways.append("offload=true")
    ways.append("a smaller depth or block_size" if weights_fit else "a smaller depth")
    return "try " + "; or ".join(ways)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def dry_run(launch: Launch, task: Task, state: State) -> None:
    config, model = launch.config, blank_model(task.arch)
    task.model, task.multiplied_params = model, multiplied_params(model)
    freeze(model, config, launch.start)
    cfg, flops = plan(task, state)
    memory = memory_needed(model, config, task.dtype, task.device.type == "cpu")
    needed, available = sum(memory.values()), capacity(task.device)
    parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in memory.items())
    say(f"memory per rank: about {needed / 1e9:.2f} GB ({parts})")
    tokens = max(0, cfg.max_iters - state.step) * cfg.rows_per_step * task.data.tokens_per_row
    peak = peak_flops(task.device, task.dtype)
    seconds = tokens * flops / (peak * world_size())
    span = f"{duration(seconds / 0.5)} to {duration(seconds / 0.15)}"
    say(f"time: about {span} (50% to 15% of {peak / 1e12:.2f} TFLOP/s per rank)")
    if needed > available:
        advice = less_memory(config, weights_fit=needed - memory["activations"] < available)
        say(f"warning: this needs about {needed / 1e9:.0f} GB of {available / 1e9:.0f}; {advice}")
