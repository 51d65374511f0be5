"""Which weights train, when an adapter, an image encoder or the config says that not all do."""

import inspect
import re
from collections.abc import Collection
from functools import cache

from torch import nn

from engine.source import BY_TOKEN, trains_whole_decoder
from model import Model
from trainer_config import AdapterConfig, TrainerConfig
from utils import UserError

UNUSED_IN_ENCODER = re.compile(r"mask_token|pooler|\.head\.|post_layernorm|vision\.encoder\.layernorm")
PLAIN_LAYERS = ("Linear", "Conv1D", "FalconLinear")  # other subclasses of nn.Linear compute something else
ROUTER = re.compile(r"\bgate\b|router")


@cache
def read_directly(kind: type) -> set[str]:
    """The layers whose matrix a class of transformers multiplies by itself, and so would skip an adapter on."""
    names = set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", inspect.getsource(kind)))
    return names | {"out_proj"} if "Mamba" in kind.__name__ else names  # as its fused kernel does


def adaptable(module: nn.Module, only: Collection = ()) -> dict:
    """By name: in model.py the linear layers that end in _proj, and in other families all but the routers."""
    found = {}
    for name, layer in module.named_modules():
        path, _, leaf = name.rpartition(".")
        owner: type = type(module.get_submodule(path))
        if not owner.__module__.startswith("transformers."):
            fits = isinstance(layer, nn.Linear) and leaf.endswith("_proj")
        else:
            fits = type(layer).__name__ in PLAIN_LAYERS and not ROUTER.search(name) and leaf not in read_directly(owner)
        if fits and (leaf in only or not only):
            found[name] = layer
    return found


def inside(name: str, modules: list[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def check_modules(model: Model, cfg: AdapterConfig, layers: dict) -> None:
    for module in cfg.train_modules:
        if not any(inside(name, [module]) for name, _ in model.named_parameters()):
            hint = "try mlp, self_attn, norm or layers.0; a tied head is embed_tokens"
            raise UserError(f"train_modules: the model has no {module}; {hint}")
    known = {name.split(".")[-1] for name in layers}
    if unknown := set(cfg.target_modules) - known:
        raise UserError(f"target_modules: no {min(unknown)} here; choose from {', '.join(sorted(known))}")
    if cfg.lora_rank and cfg.train_last_blocks:
        raise UserError("train_last_blocks and lora_rank are two ways to train less; keep one")


def freeze_parts(model: Model, config: TrainerConfig, pretrained: Collection[str]) -> None:
    """Turn off `requires_grad`, and never on. What the `pretrained` model lacks trains whatever else is frozen."""
    cfg = config.adapter
    layers = adaptable(model.layers)
    check_modules(model, cfg, layers)
    chosen = cfg.train_modules + [f"layers.{len(model.layers) - 1 - back}" for back in range(cfg.train_last_blocks)]
    matrices = {layer.weight for layer in layers.values()}

    def trains(name: str) -> bool:
        if name.startswith("vision.encoder."):  # parts that never see a gradient would stall DDP
            return not cfg.freeze_encoder and not UNUSED_IN_ENCODER.search(name)
        if name.startswith("vision."):
            return True
        if pretrained and (name not in pretrained or name == "score.weight"):
            return True
        if cfg.freeze_decoder:
            return False
        if pretrained and config.add_tokens and name in BY_TOKEN:
            return True
        return trains_whole_decoder(cfg) or inside(name, chosen)

    for name, weight in model.named_parameters():
        if not trains(name):
            weight.requires_grad = False
        elif (cfg.quantize or cfg.pissa) and weight in matrices:
            raise UserError(f"train_modules covers {name}, which quantize and pissa need frozen; drop it")
