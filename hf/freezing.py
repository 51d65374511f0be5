"""Which weights train, when an adapter, an image encoder or the config says that not all do."""

from collections.abc import Collection

from engine.trained import BY_TOKEN, trains_whole_decoder
from hf.lora import adaptable, projections
from model import Model
from trainer_config import AdapterConfig, TrainerConfig
from utils import UserError

UNUSED_IN_ENCODER = ("mask_token", "pooler", ".head.", "post_layernorm", "vision.encoder.layernorm")


def inside(name: str, modules: list[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def check_modules(model: Model, cfg: AdapterConfig) -> None:
    for module in cfg.train_modules:
        if not any(inside(name, [module]) for name, _ in model.named_parameters()):
            hint = " (a tied head is embed_tokens)" if module == "lm_head" else ""
            raise UserError(f"train_modules: the model has no {module}{hint}; try mlp, self_attn, norm or layers.0")
    if unknown := set(cfg.target_modules) - set(projections(model.layers)):
        raise UserError(f"target_modules: no {min(unknown)} here; choose from {', '.join(projections(model.layers))}")
    if cfg.lora_rank and not projections(model.layers):
        raise UserError("this model's blocks have no linear layer for LoRA to adapt; set lora_rank=0")
    if cfg.lora_rank and cfg.train_last_blocks:
        raise UserError("train_last_blocks and lora_rank are two ways to train less; keep one")


def freeze_parts(model: Model, config: TrainerConfig, pretrained: Collection[str]) -> None:
    """Turn off `requires_grad`, and never on. What the `pretrained` model lacks trains whatever else is frozen."""
    cfg = config.adapter
    check_modules(model, cfg)
    first_trained = max(0, len(model.layers) - cfg.train_last_blocks)
    chosen = cfg.train_modules + [f"layers.{index}" for index in range(first_trained, len(model.layers))]

    matrices = {layer.weight for layer in adaptable(model.layers).values()}

    def trains(name: str) -> bool:
        if name.startswith("vision.encoder."):  # parts that never see a gradient would stall DDP
            return not cfg.freeze_encoder and not any(part in name for part in UNUSED_IN_ENCODER)
        if name.startswith("vision."):
            return True
        if pretrained and (name not in pretrained or name == "score.weight"):
            return True
        if cfg.freeze_decoder:
            return False
        if pretrained and config.data.add_tokens and name in BY_TOKEN:
            return True
        return trains_whole_decoder(cfg) or inside(name, chosen)

    for name, weight in model.named_parameters():
        if not trains(name):
            weight.requires_grad = False
        elif (cfg.quantize or cfg.pissa) and weight in matrices:
            raise UserError(f"train_modules covers {name}, which quantize and pissa need frozen; drop it")
