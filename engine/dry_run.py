"""What a run would ask of the machine: its memory and its time."""

import math
import os
from datetime import timedelta

import torch

from checkpoint import State
from engine.build import blank_model, freeze, multiplied_params
from hf.freezing import adaptable
from metrics import peak_flops
from model import CPU_CHUNK, GPU_CHUNK, Model
from settings import Launch
from train import Task, plan
from trainer_config import TrainerConfig
from utils import say, world_size

QUANTISED: dict = {"4bit": 0.516, "hqq": 0.625, "8bit": 1}  # bytes in a weight, with its share of the scales


def memory_needed(model: Model, config: TrainerConfig, dtype: str, on_cpu: bool) -> dict[str, float]:
    """A rough count of the bytes on one rank's device."""
    arch, strategy, ranks = model.arch, config.strategy, world_size()
    word = 2 if dtype == "pure_bfloat16" else 4  # bytes in a weight
    half = 4 if dtype == "float32" else 2  # and in an activation
    targets = adaptable(model.layers, config.target_modules).values()
    adapter = config.lora_rank * sum(sum(layer.weight.shape) for layer in targets)
    total = adapter + sum(map(torch.numel, model.parameters()))
    trained = adapter + sum(p.numel() for p in model.parameters() if p.requires_grad)
    sharers = {"zero2": ranks, "zero3": ranks, "hybrid": int(os.getenv("LOCAL_WORLD_SIZE", 1))}
    share = 0 if config.offload else 1 / sharers.get(strategy, 1)  # of the weights that this device keeps
    small = QUANTISED.get(config.quantize, word if strategy in sharers else half)  # bytes in a frozen matrix's weight
    spared = 0
    for layer in adaptable(model.layers).values():
        if config.quantize or (type(layer) is torch.nn.Linear and not layer.weight.requires_grad):
            spared += layer.weight.numel() * (word - small)
    gathered = 0  # bytes for each weight that zero2 keeps whole from the forward pass to the backward one
    if strategy == "zero2":
        gathered = 2 if "bfloat16" in dtype else 4
    moments = {"adamw": 2, "adafactor": 0, "muon": 1.5}.get(config.optimizer, 1)
    tokens = min(config.batch_size, math.ceil(config.training.rows_per_step / ranks)) * config.block_size
    mlp = arch.mlp_width * (3 if arch.mlp == "swiglu" else 2) * (arch.experts_per_token if arch.n_expert else 1)
    block = tokens * (arch.n_embd * (2 * word + 10 * half) + mlp * half)
    kept = tokens * arch.n_embd * word if config.activation_checkpointing else block
    logits = min(tokens * arch.vocab_size, CPU_CHUNK if on_cpu else GPU_CHUNK)
    head = arch.vocab_size * arch.n_embd * (4 + 2 * half) + logits * 12
    by_rows = model.embed_ngrams and config.optimizer == "muon" and config.ngram_lr
    stateful = max(0, trained - arch.ngram_rows * arch.n_embd) if by_rows else trained
    return {
        "weights": total * (word * share + gathered) - spared,
        "gradients": trained * word * share,
        "optimiser": stateful * word * moments * (1 / ranks if strategy == "zero1" else share),
        "activations": kept * arch.n_layer + block + head,
    }


def dry_run(launch: Launch, task: Task, state: State) -> None:
    model = task.model = blank_model(task.arch)
    task.multiplied_params = multiplied_params(model)
    freeze(model, task.config, launch.start)
    cfg, flops = plan(task, state)
    memory = memory_needed(model, task.config, task.dtype, task.device.type == "cpu")
    parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in memory.items())
    say(f"memory per rank: about {sum(memory.values()) / 1e9:.2f} GB ({parts})")
    tokens = max(0, cfg.max_iters - state.step) * cfg.rows_per_step * task.data.tokens_per_row
    peak = peak_flops(task.device, task.dtype)
    at_peak = timedelta(seconds=tokens * flops // (peak * world_size()))
    say(f"time: about {2 * at_peak} to {7 * at_peak} (a half to a seventh of {peak / 1e12:.2f} TFLOP/s per rank)")
