"""What a run takes over from the trained model that `init_from` names."""

from pathlib import Path

from engine.source import open_source
from engine.trained import TrainedModel
from objectives import OBJECTIVES
from resume import but_for, resolved, show
from settings import Launch, Settings, checked, dialled, only
from trainer_config import ModelConfig
from utils import UserError, say

ADJUSTABLE = ("model.rope_scaling", "model.rope_theta", "model.aux_loss_coef")  # on a trained model
ADJUSTABLE_WITHOUT_VISION = (*ADJUSTABLE, "model.vision_encoder", "model.image_size")
# A model key that is not here is a switch that an edit has added. It too may be adjusted, which starts new weights.
SHIPPED = [
    "arch", "depth", "n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "n_hidden", "norm", "norm_eps",
    "positions", "rope_theta", "rope_scaling", "mlp", "qk_norm", "qkv_bias", "tie_embeddings", "layer_groups",
    "zero_init", "initializer_range", "token_shift", "ngram", "ngram_rows", "recall", "n_expert",
    "experts_per_token", "aux_loss_coef", "vision_encoder", "image_size",
]  # fmt: skip


def from_trained(folder: Path, record: dict, recipe: Settings, arguments: Settings) -> Launch:
    asked = only(recipe | arguments, "init_from|pretrained_models|eval_only|objective")
    start = open_source(asked.init_from, asked.pretrained_models)
    if any(path.is_relative_to(folder.resolve()) for path in start.folders()) and not asked.eval_only:
        raise UserError(f"{folder} is both init_from and out_dir; use init_from=resume, or another out_dir")
    if start.arch.reward_head and not OBJECTIVES[asked.objective].reward_head:
        raise UserError(f"{start.name} is a reward model, which writes no text; set objective=reward, or name another")
    # The dial's rates suit the model that is trained.
    its_own = {f"model.{key}": getattr(start.arch, key) for key in ("n_embd", "n_head", "n_kv_head", "tie_embeddings")}
    its_own["model.head_dim"] = start.arch.head_dim
    config = checked(inherit(start, dialled(recipe, arguments | its_own), arguments), recipe, arguments)
    say(f"starting from {start.checkpoint or start.name}, which brings its own shape and tokenizer")
    return Launch(folder, config, record, start=start)


def refuse_own_features(start: TrainedModel, given: Settings, inherited: Settings) -> None:
    """Those that need model.py, for a model that runs on transformers' modules."""
    keys = [key for key in given if key.startswith("model.") and given[key] != inherited.get(key)]
    cfg = only(given, "compile|log_attention").training
    keys += [f"training.{key}" for key in ("compile", "log_attention") if getattr(cfg, key) is True]
    if keys:
        raise UserError(f"{keys[0]} needs model.py, and {start.name} runs on transformers' modules; drop it")


def inherit(start: TrainedModel, given: Settings, arguments: Settings) -> Settings:
    """`given`, with the shape and the tokenizer of `start`. An argument that contradicts them is refused."""
    name, theirs = given["training.init_from"], start.arch.model_dump()
    inherited = {f"model.{key}": theirs[key] for key in ModelConfig.model_fields}
    inherited |= {"training.bias": theirs["bias"], "training.layer_sharing": theirs["layer_sharing"]}
    inherited["data.tokenizer"] = start.config.data.tokenizer if start.config else name
    if only(given, "continue_adapter").adapter.continue_adapter:
        if not (start.adapter and start.config):
            raise UserError(f"continue_adapter needs a LoRA run as init_from, and {name} is none")
        shape = ("lora_rank", "lora_alpha", "target_modules", "pissa")
        inherited |= {f"adapter.{key}": getattr(start.config.adapter, key) for key in shape}
    adjustable: tuple[str, ...] = ADJUSTABLE if start.arch.vision else ADJUSTABLE_WITHOUT_VISION
    if start.arch.transformers:
        adjustable = ()
    adjustable += tuple(f"model.{key}" for key in ModelConfig.model_fields if key not in SHIPPED)
    inherited = but_for(inherited, given.keys() & adjustable)
    settings = inherited | but_for(given, inherited)
    if start.arch.transformers:
        refuse_own_features(start, settings | arguments, inherited)
    if asked := {key: value for key, value in arguments.items() if key in inherited}:
        for key, value in resolved(settings | asked).items():
            if key in asked and value != inherited[key]:
                raise UserError(f"{key}={show(value)} cannot apply, as {name} has {show(inherited[key])}; drop it")
    return settings
