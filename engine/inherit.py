"""What a run takes over from the trained model that `init_from` names."""

from pathlib import Path

from engine.source import TrainedModel, open_source
from objectives import OBJECTIVES
from resume import but_for, resolved, show
from settings import Launch, Settings, checked, dialled, full_key, nest, only
from trainer_config import ModelConfig
from utils import UserError, say

MODEL_KEYS = set(ModelConfig.model_fields)
# A model key that is not here is a switch that an edit has added. It too may be adjusted, which starts new weights.
SHIPPED = {
    "arch", "depth", "n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "n_hidden", "norm", "norm_eps",
    "positions", "rope_theta", "rope_scaling", "mlp", "qk_norm", "qkv_bias", "tie_embeddings", "layer_groups",
    "zero_init", "initializer_range", "token_shift", "key_shift", "gated_attention", "value_embedding", "ngram",
    "ngram_rows", "recall", "n_expert", "experts_per_token", "aux_loss_coef", "vision_encoder", "image_size",
}  # fmt: skip


def from_trained(folder: Path, record: dict, recipe: Settings, arguments: Settings) -> Launch:
    asked = only(recipe | arguments, "init_from|pretrained_models|eval_only|objective")
    start = open_source(asked.init_from, asked.pretrained_models)
    if start.reads_from(folder) and not asked.eval_only:
        raise UserError(f"{folder} is both init_from and out_dir; use init_from=resume, or another out_dir")
    if start.arch.reward_head and not OBJECTIVES[asked.objective].reward_head:
        raise UserError(f"{start.name} is a reward model, which writes no text; set objective=reward, or name another")
    if not start.arch.depth:  # the dial's rates and budget would undo what another model has learnt
        recipe = but_for(recipe, ["model.depth"])
    sizes = ("n_embd", "n_head", "n_kv_head", "head_dim", "tie_embeddings")  # the dial's rates suit these
    its_own = {f"model.{key}": getattr(start.arch, key) for key in sizes}
    config = checked(inherit(start, dialled(recipe, arguments | its_own), arguments), recipe, arguments)
    say(f"starting from {start}, which brings its own shape and tokenizer")
    return Launch(folder, config, record, start=start, given=recipe | arguments)


def inherit(start: TrainedModel, given: Settings, arguments: Settings) -> Settings:
    """`given`, with the shape and the tokenizer of `start`. An argument that contradicts them is refused."""
    name, arch = given["training.init_from"], start.arch
    values = arch.model_dump()
    theirs = {full_key(key): values[key] for key in (*MODEL_KEYS, "bias", "layer_sharing")}
    theirs["data.tokenizer"] = start.config.tokenizer if start.config else name
    asked = only(given, "continue_adapter|compile|log_attention")
    if asked.continue_adapter:
        if not start.adapter:
            raise UserError(f"continue_adapter needs a LoRA run as init_from, and {name} is none")
        shape = ("lora_rank", "lora_alpha", "target_modules", "pissa")
        theirs |= {f"adapter.{key}": getattr(start.config, key) for key in shape}
    adjustable = MODEL_KEYS - SHIPPED
    if not arch.transformers:
        adjustable |= {"rope_scaling", "rope_theta", "aux_loss_coef"}
        if not arch.vision:
            adjustable |= {"vision_encoder", "image_size"}
    adjusted = [f"model.{key}" for key in nest(given).get("model", {}) if key in adjustable]
    theirs = but_for(theirs, adjusted)
    settings = given | theirs
    if arch.transformers:
        wanted = settings | arguments
        keys = [key for key in wanted if key.startswith("model.") and wanted[key] != theirs.get(key)]
        keys += [key for key in ("compile", "log_attention") if getattr(asked, key) is True]
        if keys:
            raise UserError(f"{keys[0]} needs model.py, and {name} runs on transformers' modules; drop it")
    for key in arguments.keys() & theirs:
        if (value := resolved(settings | arguments)[key]) != theirs[key]:
            raise UserError(f"{key}={show(value)} cannot apply, as {name} has {show(theirs[key])}; drop it")
    return settings
