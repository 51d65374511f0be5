"""A Model that is ready to use: loaded, adapted and sharded.

That goes one block at a time, so with sharding no rank holds all of a model that is loaded.
"""

from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute

from checkpoint import stored_tensors
from engine.sharding import is_sharded, make_mesh, shard, whole
from engine.source import BY_TOKEN, TrainedModel, lora_scale, trains_whole_decoder
from errors import name_list, refuse_random_buffers
from layers.trust import trusted
from model import Model
from resume import Checkpoint, Weights, differences, fitted, note_other_code, plain_name, require_same_names
from trainer_config import AdapterConfig, Architecture, TrainerConfig
from utils import rank, require, say

LARGE_PARTS = ("layers", "embed", "lm_head")


def blank_model(arch: Architecture) -> Model:
    """With matrices that a loader is to fill. They take no memory until then."""
    if arch.transformers:
        return require("hf.transformers_model:TransformersModel")(arch)
    model = Model(arch.model_copy(update={"to_be_loaded": LARGE_PARTS}))
    model.arch = arch
    return model


def model_for(arch: Architecture, weights: Weights, draws: bool = True) -> Model:
    """Blank if `weights` can fill it. Otherwise an edit may derive a new weight from any other, so all are drawn."""
    with torch.random.fork_rng(devices=[]):
        model = blank_model(arch)
    lacking = any(not name.startswith(("score", "vision")) for name in stored_tensors(model).keys() - weights)
    return Model(arch) if lacking and draws and not arch.transformers else model


def multiplied_params(model: Model) -> int:
    """Without idle experts, and the head that a reward model does not use."""
    arch, total = model.arch, model.multiplied_params()
    if arch.n_expert:
        expert = model.get_submodule("layers.0.mlp.experts.0")
        total -= arch.n_layer * (arch.n_expert - arch.experts_per_token) * sum(map(torch.numel, expert.parameters()))
    return total - model.head_weight.numel() * arch.reward_head


def freeze(model: Model, config: TrainerConfig, start: TrainedModel | None) -> None:
    if config.vision_encoder or not trains_whole_decoder(config.adapter):
        require("hf.freezing:freeze_parts")(model, config, start.weights if start else {})


def filled_units(
    model: Model, weights: Weights, device: torch.device, dtype: str, may_grow: bool, drawn_once: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """Give each block and then the rest of the model its values on `device`, and yield it with its names' prefix.

    What `weights` lacks starts as model.py says: if `drawn_once`, on rank 0 alone.
    With `may_grow`, added tokens start as the mean of the others.
    Tensors change in place, so weights that are tied stay tied.
    """
    precision = torch.bfloat16 if dtype == "pure_bfloat16" else torch.float32
    left = stored_tensors(model)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    blocks = [(f"layers.{index}.", block) for index, block in enumerate(model.layers)]
    for prefix, unit in [*blocks, ("", model)]:
        for name in [name for name in left if name.startswith(prefix)]:
            tensor = left.pop(name)
            value = weights[name]() if name in weights else tensor.data
            if drawn_once and name not in weights:
                torch.distributed.broadcast(value, 0)
            if may_grow and name in BY_TOKEN and len(value) < len(tensor):
                added = value.float().mean(0).expand_as(tensor[len(value) :])
                value = torch.cat((value, added))
            kind = precision if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
            tensor.data = fitted(name, value, tensor.shape).to(device, kind).contiguous()
        yield prefix, unit


def halve_frozen(block: nn.Module, dtype: str) -> None:
    """Autocast would make this same half-precision copy of a frozen matrix at every use."""
    for module in block.modules():
        if dtype in ("bfloat16", "float16") and type(module) is nn.Linear and not module.weight.requires_grad:
            module.to(getattr(torch, dtype))


def keep_logits_exact(model: Model) -> None:
    """A trained GPT-2's logits lie near -100, where half precision has steps of 0.06 to 0.5."""
    logits = model.logits

    def in_full_precision(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return logits(hidden.to(model.head_weight.dtype))

    if model.arch.arch == "gpt2":
        model.logits = in_full_precision  # type: ignore[method-assign]


def recomputed_forward(block: nn.Module, *inputs: Any, **named: Any) -> Any:
    """A method, so that the compiler traces it, and all blocks share its graph."""
    return recompute(type(block).forward, block, *inputs, use_reentrant=False, **named)


def build_model(
    arch: Architecture,
    config: TrainerConfig,
    start: TrainedModel | None,
    checkpoint: Checkpoint | None,
    device: torch.device,
    dtype: str,
) -> Model:
    """A model that is ready to train, from a checkpoint, the model that the run starts from, or scratch."""
    trusted.clear()  # of what an earlier run in this process has checked
    weights = dict(start.starting_weights(config.adapter)) if start else {}
    if checkpoint:
        weights = checkpoint.weights(weights)
    elif config.vision_encoder and not (start and start.arch.vision):
        weights |= require("hf.transformers_source:encoder_weights")(config.vision_encoder)
    sharded = is_sharded(config)
    model = model_for(arch, weights, draws=not checkpoint and not (sharded and rank()))
    if not arch.transformers:
        refuse_random_buffers(model)
    if checkpoint:
        require_same_names(model, weights, checkpoint.run)
    elif start:
        new, unused = differences(model, weights)
        if new:
            say(f"new weights, which {start.name} lacks: {name_list(new)}")
        if unused:
            say(f"weights of {start.name} that this model has no place for: {name_list(unused)}")
    freeze(model, config, start)
    mesh = make_mesh(config.parallel, device) if sharded else None
    for prefix, unit in filled_units(model, weights, device, dtype, may_grow=True, drawn_once=sharded):
        if prefix and config.lora_rank:
            require("hf.lora:add_lora")(unit, prefix, config.adapter, weights, config.seed)
        if not prefix and arch.new_tokens:
            require("hf.new_tokens:add_token_rows")(model, weights)
        if prefix and config.activation_checkpointing:
            unit.forward = MethodType(recomputed_forward, unit)
        if sharded:
            shard(unit, config.parallel, mesh, dtype)
        elif prefix:
            halve_frozen(unit, dtype)
    if config.init_from != "scratch":
        keep_logits_exact(model)
    return model


def frozen_model(
    arch: Architecture, weights: Weights, device: torch.device, dtype: str, exactly_as: str | None = None
) -> Model:
    """A whole model that will not be trained. With `exactly_as`, the name of their source, `weights` must all fit."""
    with torch.random.fork_rng(devices=[]):  # a layer that draws its initial values must not disturb training
        model = model_for(arch, weights, draws=not exactly_as).requires_grad_(False).eval()
    if exactly_as:
        require_same_names(model, weights, exactly_as)
    for prefix, unit in filled_units(model, weights, device, dtype, may_grow=not exactly_as):
        if prefix:
            halve_frozen(unit, dtype)
    if dtype != "float32":
        keep_logits_exact(model)
    return model


def load_model(source: TrainedModel, device: torch.device, dtype: str) -> Model:
    """For sampling, evaluation and export, or as a teacher."""
    note_other_code(source.folder, source.record, "model.py")
    return frozen_model(source.arch, source.weights, device, dtype, exactly_as=source.name)


def gathered_weights(model: Model, cfg: AdapterConfig) -> Weights:
    """Those of a sharded model, with its adapter merged in. All ranks must read them in the same order."""

    def read(tensor: Tensor) -> Tensor:
        return whole(tensor.detach()).cpu()

    weights: Weights = {plain_name(name): partial(read, tensor) for name, tensor in stored_tensors(model).items()}
    if not cfg.lora_rank:
        return weights
    adapter = {name: value for name, value in weights.items() if ".lora_" in name}
    return require("hf.merging:merge_adapter")(weights, adapter, lora_scale(cfg), model.arch)


def frozen_weights(model: Model, start: TrainedModel) -> list[str]:
    """Those that are still as the starting model has them, which checkpoints can therefore leave out."""
    names = [plain_name(name) for name, weight in model.named_parameters() if not weight.requires_grad]
    grown = BY_TOKEN if model.arch.vocab_size > start.arch.vocab_size else ()
    return [name for name in names if name in start.weights and name not in grown]
