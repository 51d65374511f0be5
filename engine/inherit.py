"""What a run takes over from the trained model that `init_from` names."""

from pathlib import Path

from engine.settings import Settings, flatten, make_config, only, show
from engine.source import open_source
from storage.trained import TrainedModel
from trainer_config import ModelConfig
from utils import UserError

ADJUSTABLE = ("model.rope_scaling", "model.rope_theta", "model.aux_loss_coef")  # on a trained model
ADJUSTABLE_WITHOUT_VISION = (*ADJUSTABLE, "model.vision_encoder", "model.image_size")
# A model key that is not here is a switch that an edit has added. It too may be adjusted, which starts new weights.
SHIPPED = [
    "arch", "depth", "n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "n_hidden", "norm", "norm_eps",
    "positions", "rope_theta", "rope_scaling", "mlp", "qk_norm", "qkv_bias", "tie_embeddings", "layer_groups",
    "zero_init", "initializer_range", "token_shift", "ngram", "ngram_rows", "recall", "n_expert",
    "experts_per_token", "aux_loss_coef", "vision_encoder", "image_size",
]  # fmt: skip


def open_start(given: Settings, folder: Path, reward_head: bool) -> TrainedModel:
    """For a new run in `folder`, whose own model has a `reward_head` or not."""
    name = given["training.init_from"]
    start = open_source(name, given.get("outputs.pretrained_models", "runs"))
    held = any(path.is_relative_to(folder.resolve()) for path in start.folders())
    if held and not only(given, "training.eval_only").training.eval_only:
        raise UserError(f"{folder} is both init_from and out_dir; use init_from=resume, or another out_dir")
    if start.arch.reward_head and not reward_head:
        raise UserError(f"{name} is a reward model, which writes no text; set objective=reward, or start from another")
    return start


def refuse_own_features(start: TrainedModel, given: Settings, inherited: Settings) -> None:
    """Those that need model.py, for a model that runs on transformers' modules."""
    keys = [key for key in given if key.startswith("model.") and given[key] != inherited.get(key)]
    cfg = only(given, "training.compile", "training.log_attention").training
    keys += [f"training.{key}" for key in ("compile", "log_attention") if getattr(cfg, key) is True]
    if keys:
        raise UserError(f"{keys[0]} needs model.py, and {start.name} runs on transformers' modules; drop it")


def inherit(start: TrainedModel, given: Settings, overrides: Settings, origins: dict[str, str]) -> Settings:
    """`given`, with the shape and the tokenizer of `start`. An override that contradicts them is refused."""
    name, theirs = given["training.init_from"], start.arch.model_dump()
    inherited = {f"model.{key}": theirs[key] for key in ModelConfig.model_fields}
    inherited |= {"training.bias": theirs["bias"], "training.layer_sharing": theirs["layer_sharing"]}
    inherited["data.tokenizer"] = start.config.data.tokenizer if start.config else name
    if only(given, "adapter.continue_adapter").adapter.continue_adapter:
        if not (start.adapter and start.config):
            raise UserError(f"continue_adapter needs a LoRA run as init_from, and {name} is none")
        shape = ("lora_rank", "lora_alpha", "target_modules", "pissa")
        inherited |= {f"adapter.{key}": getattr(start.config.adapter, key) for key in shape}
    adjustable: tuple[str, ...] = ADJUSTABLE if start.arch.vision else ADJUSTABLE_WITHOUT_VISION
    if start.arch.transformers:
        adjustable = ()
    adjustable += tuple(f"model.{key}" for key in ModelConfig.model_fields if key not in SHIPPED)
    inherited = {key: value for key, value in inherited.items() if not (key in given and key in adjustable)}
    settings = inherited | {key: value for key, value in given.items() if key not in inherited}
    if start.arch.transformers:
        refuse_own_features(start, settings | overrides, inherited)
    if asked := {key: value for key, value in overrides.items() if key in inherited}:
        for key, value in flatten(make_config(settings | asked, origins)).items():
            if key in asked and value != inherited[key]:
                raise UserError(f"{key}={show(value)} cannot apply, as {name} has {show(inherited[key])}; drop it")
    return settings
