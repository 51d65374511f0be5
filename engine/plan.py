"""What a launch is about to do: how many steps that is, and what it will ask of the machine."""

import math
from typing import Any

import torch

from data.order import Dataset
from data.tokenizer import Tokenizer
from engine.build import blank_model, freeze
from engine.checkpoint import State
from engine.memory import capacity, less_memory, memory_needed
from engine.speed import flops_per_token, peak_flops, working_params
from engine.weights import refuse_random_buffers
from model import Model
from storage.trained import TrainedModel
from trainer_config import ENDING_SCHEDULES, Architecture, TrainerConfig, TrainingConfig
from utils import say, world_size

REPEATED = 1.5  # epochs, from which an n-gram table is warned of
ALPHABET = 512  # ids; up to this many make too few n-grams to learn a text by heart


def plan_run(
    config: TrainerConfig,
    arch: Architecture,
    start: TrainedModel | None,
    data: Dataset,
    state: State,
    device: torch.device,
    dtype: str,
) -> TrainingConfig:
    """Announce the plan. Returns a copy of the training settings with the budget in steps and the dtype chosen."""
    model = blank_model(arch)
    refuse_random_buffers(model)
    freeze(model, config, start)
    max_iters = count_steps(config.training, model, data, state)
    cfg = in_steps(config.training, max_iters).model_copy(update={"dtype": dtype})
    steps_left = max(0, max_iters - state.step)
    data.report(state.rows + steps_left * cfg.rows_per_step)
    tokens = steps_left * cfg.rows_per_step * data.tokens_per_row
    parameters = sum(p.numel() for p in model.parameters())
    if arch.transformers:
        say(f"running on transformers' modules, as model.py lacks {arch.transformers['lack']}")
    elif start:
        say("running on model.py")
    say(
        f"{arch.family} {arch.n_layer} x {arch.n_embd}, {parameters:,} parameters; "
        f"{steps_left:,} steps and {tokens:,.0f} tokens to go; {world_size()} x {device.type}, {dtype}"
    )
    epoch_rows = data.rows_per_epoch * data.repeats
    epochs = (state.rows + steps_left * cfg.rows_per_step) / epoch_rows
    by_rows = cfg.table_learns_by_rows and model.embed_ngrams is not None
    if by_rows and epochs > REPEATED and arch.vocab_size > ALPHABET:
        say(
            f"note: the text repeats after {epoch_rows // cfg.rows_per_step:,} steps, and the "
            "n-gram table learns repeated text by heart; if the validation loss rises, set ngram=1"
        )
    end = cfg.lr_decay_iters or max_iters
    decays_to_zero = cfg.lr_schedule in ENDING_SCHEDULES and cfg.min_lr == 0
    if decays_to_zero and end < max_iters and steps_left:
        say(f"note: the learning rate is 0 from step {end:,} on; raise lr_decay_iters or min_lr")
    if beyond := [str(step) for step in cfg.keep_steps if step > max_iters]:
        say(f"note: keep_steps has {','.join(beyond)}, but the run ends at step {max_iters}")
    if cfg.fork and not steps_left and not cfg.eval_only:
        say(f"note: the budget is spent at step {state.step}; raise max_iters to train on")
    if cfg.max_minutes:
        say(f"or as many as fit in max_minutes={cfg.max_minutes:g}")
    memory = memory_needed(model, config, dtype)
    needed, available = sum(memory.values()), capacity(device)
    if cfg.dry_run:
        parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in memory.items())
        say(f"memory per rank: about {needed / 1e9:.2f} GB ({parts})")
        peak = peak_flops(device, dtype)
        seconds = tokens * flops_per_token(model, cfg.block_size) / (peak * world_size())
        span = f"{duration(seconds / 0.5)} to {duration(seconds / 0.15)}"
        say(f"time: about {span} (50% to 15% of {peak / 1e12:.2f} TFLOP/s per rank)")
    if needed > available:  # the system may kill a CPU run without a word, so say it now
        advice = less_memory(config, weights_fit=needed - memory["activations"] < available)
        say(f"warning: this needs about {needed / 1e9:.0f} GB of {available / 1e9:.0f}; {advice}")
    return cfg


def describe_run(model: Model, cfg: TrainingConfig, tokenizer: Tokenizer, data: str, val_data: str) -> dict[str, Any]:
    """What run.json tells a resume, and whoever compares runs. `data` and `val_data` are fingerprints."""
    return {
        "data": data,
        "val_data": val_data,
        "tokenizer": tokenizer.fingerprint,
        "last_step": cfg.max_iters,
        "flops_per_token": flops_per_token(model, cfg.block_size),
    }


def count_steps(cfg: TrainingConfig, model: Model, data: Dataset, state: State) -> int:
    """The step at which the budget is spent. Earlier steps may have had another size."""
    if cfg.epochs:
        rows = cfg.epochs * (data.rows_per_epoch * data.repeats)
    elif cfg.max_tokens:
        rows = cfg.max_tokens / data.tokens_per_row - state.earlier_rows
    elif cfg.tokens_per_param:
        rows = cfg.tokens_per_param * working_params(model) / data.tokens_per_row - state.earlier_rows
    else:
        return cfg.max_iters
    rows_left = max(0, math.ceil(rows) - state.rows)
    return state.step + math.ceil(rows_left / cfg.rows_per_step)


def in_steps(cfg: TrainingConfig, max_iters: int) -> TrainingConfig:
    """A copy in which the schedule has one name, its lengths are in steps, and its rates are multiplied."""
    rates = cfg.model_dump(include={"learning_rate", "embedding_lr", "muon_lr", "ngram_lr", "initial_lr", "min_lr"})
    cfg = cfg.model_copy(update={name: rate * cfg.lr_multiplier for name, rate in rates.items() if rate})
    schedule = cfg.lr_schedule if cfg.decay_lr else "constant"
    warmup = cfg.warmup_iters if cfg.warmup_ratio is None else math.ceil(cfg.warmup_ratio * max_iters)
    return cfg.model_copy(
        update={
            "max_iters": max_iters,
            "lr_multiplier": 1.0,
            "lr_schedule": "cosine" if schedule == "cosine_with_min_lr" else schedule,
            "warmup_iters": 0 if schedule == "constant" else warmup,
            "lr_decay_iters": cfg.lr_decay_iters or max_iters,
        }
    )


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
