"""The size dial: everything that follows from `depth`. docs/performance.md has the sweeps behind these rules."""

import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainer_config import PRESETS, ModelConfig, TrainingConfig

# The rates at width 128 and 4,096 tokens a step, and the powers by which they follow those two.
RATES = {"muon_lr": 0.04, "learning_rate": 0.017, "embedding_lr": 0.2}
BY_WIDTH, BY_BATCH = -0.5, 0.1
LARGEST_TABLE = 1 << 28  # numbers, or 1 GB
BATCH_KEYS = ("block_size", "batch_size", "gradient_accumulation_steps")


def size(value: Any) -> float:
    """The value may still be text; one that is no size is refused later, by its name."""
    try:
        return min(max(1.0, float(value)), 1e9)
    except (TypeError, ValueError):
        return 1.0


def step_tokens(settings: dict[str, Any]) -> float:
    fields = TrainingConfig.model_fields
    return math.prod(size(settings.get(f"training.{name}", fields[name].default)) for name in BATCH_KEYS)


def head_is_tied(settings: dict[str, Any]) -> bool:
    """By its key, or else by the preset. A value that is no boolean is refused later, by its name."""
    arch = ModelConfig.spelled("arch", str(settings.get("model.arch")))
    preset = PRESETS.get(arch, {})
    try:
        return TypeAdapter(bool).validate_python(settings.get("model.tie_embeddings"))
    except ValidationError:
        return preset.get("tie_embeddings", ModelConfig().tie_embeddings)


def dialled_shape(depth: int) -> dict[str, Any]:
    model = {
        "arch": "fast",
        "n_layer": depth,
        "n_embd": 64 * depth,
        "n_head": depth // 2 if depth >= 12 and depth % 2 == 0 else depth,
        "n_hidden": None,
        "n_kv_head": None,
        "head_dim": None,
        "recall": 3,
        "ngram": 3,
    }
    return {f"model.{key}": value for key, value in model.items()}


def dial(depth: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The rates and the table suit the width, batch and head in `settings`, which may not be the dial's own."""
    shape = dialled_shape(depth)
    settings = shape | settings
    width = int(size(settings["model.n_embd"]))
    shape["model.ngram_rows"] = min(depth << 17, LARGEST_TABLE // width)
    scale = (width / 128) ** BY_WIDTH * (step_tokens(settings) / 4096) ** BY_BATCH
    training = {name: float(f"{rate * scale:.3g}") for name, rate in RATES.items()} | {
        "ngram_lr": 1.2,
        "optimizer": "muon",
        "momentum": 0.85,
        "beta1": 0.6,
        "beta2": 0.99,
        "weight_decay": 0.0,
        "lr_schedule": "warmup_stable_decay",
        "warmup_iters": 0,
        "decay_fraction": 0.5,
        "lr_decay_iters": None,
        "min_lr": 0,
        "tokens_per_param": 20,
    }
    if head_is_tied(settings):  # a head diverges at an embedding's rate
        training["embedding_lr"] = training["learning_rate"]
    return shape | {f"training.{key}": value for key, value in training.items()}
