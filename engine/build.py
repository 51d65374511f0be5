"""From a blank Model to one that is ready to use: loaded, adapted and sharded.

That goes one block at a time, so with sharding no rank ever holds all of the model.
"""

import sys
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute

from engine.checkpoint import Checkpoint
from engine.provenance import code_marks
from engine.sharding import make_mesh, shard, whole
from engine.weights import differences, read_weight, require_same_names, stored_tensors
from model import Model
from storage.tensors import Weights
from storage.trained import TrainedModel, is_adapter, plain_name
from trainer_config import Architecture, TrainerConfig
from utils import name_list, say


def blank_model(arch: Architecture) -> Model:
    """With matrices that a loader is to fill."""
    if arch.transformers:
        from hf.transformers_model import TransformersModel

        return TransformersModel(arch)
    return Model(arch, blank=True)


def needs_building(config: TrainerConfig) -> bool:
    """Whether even a run from scratch needs more than `Model(arch).to(device)`."""
    saves_memory = config.parallel.sharded or config.parallel.activation_checkpointing
    return saves_memory or config.training.dtype == "pure_bfloat16" or freezes(config)


def freezes(config: TrainerConfig) -> bool:
    return bool(config.model.vision_encoder) or not config.adapter.trains_whole_decoder


def freeze(model: Model, config: TrainerConfig, start: TrainedModel | None) -> None:
    if freezes(config):
        from hf.freezing import freeze_parts

        freeze_parts(model, config, start.weights if start else {})


def filled_units(
    model: Model, weights: Weights, device: torch.device, dtype: str, may_grow: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """Give each block and then the rest of the model its values on `device`, and yield it with its names' prefix.

    What `weights` lacks starts as model.py says. Tensors change in place, so weights that are tied stay tied.
    """
    precision = torch.bfloat16 if dtype == "pure_bfloat16" else torch.float32
    left = stored_tensors(model)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    blocks = [(f"layers.{index}.", block) for index, block in enumerate(model.layers)]
    for prefix, unit in [*blocks, ("", model)]:
        for name in [name for name in left if name.startswith(prefix)]:
            tensor = left.pop(name)
            is_weight = isinstance(tensor, nn.Parameter)
            if name in weights:
                value = read_weight(name, weights, tensor.shape, may_grow)
            else:
                if is_weight:
                    model.init_weight(name)
                value = tensor.data
            kind = precision if is_weight and tensor.is_floating_point() else tensor.dtype
            tensor.data = value.to(device, kind).contiguous()
        yield prefix, unit


def halve_frozen(block: nn.Module, dtype: str) -> None:
    """Autocast would make this same half-precision copy of a frozen matrix at every use."""
    for module in block.modules():
        if dtype in ("bfloat16", "float16") and type(module) is nn.Linear and not module.weight.requires_grad:
            module.to(getattr(torch, dtype))


def recomputed_forward(block: nn.Module, *inputs: Any, **named: Any) -> Any:
    """A method, so that the compiler traces it, and all blocks share its graph."""
    return recompute(type(block).forward, block, *inputs, use_reentrant=False, **named)


def build_model(
    model: Model,
    config: TrainerConfig,
    start: TrainedModel | None,
    checkpoint: Checkpoint | None,
    device: torch.device,
    dtype: str,
) -> None:
    """Make a blank model ready to train, from a checkpoint, the model that the run starts from, or scratch."""
    weights = dict(start.starting_weights(config.adapter)) if start else {}
    if checkpoint:
        weights = checkpoint.weights(weights)
        require_same_names(model, weights, str(checkpoint.folder.parent.parent))
    elif config.model.vision_encoder and not (start and start.arch.vision):
        from hf.encoder import encoder_weights

        weights |= encoder_weights(config.model.vision_encoder)
    if start and not checkpoint:
        new, unused = differences(model, weights)
        if new:
            say(f"new weights, which {start.name} lacks: {name_list(new)}")
        if unused:
            say(f"weights of {start.name} that this model has no place for: {name_list(unused)}")
    freeze(model, config, start)
    mesh = make_mesh(config.parallel, device) if config.parallel.sharded else None
    for prefix, unit in filled_units(model, weights, device, dtype, may_grow=True):
        is_block = unit is not model
        if is_block and config.adapter.lora_rank:
            from hf.lora import add_lora

            add_lora(unit, prefix, config.adapter, weights, config.training.seed)
        if not is_block and model.arch.new_tokens:
            from hf.new_tokens import add_token_rows

            add_token_rows(model, weights)
        if is_block and config.parallel.activation_checkpointing:
            unit.forward = MethodType(recomputed_forward, unit)
        if mesh is not None:
            shard(unit, config.parallel, mesh, dtype)
        elif is_block:
            halve_frozen(unit, dtype)


def frozen_model(
    arch: Architecture, weights: Weights, device: torch.device, dtype: str, exactly_as: str | None = None
) -> Model:
    """A whole model that will not be trained. With `exactly_as`, the name of their source, `weights` must all fit."""
    with torch.random.fork_rng(devices=[]):  # a layer that draws its initial values must not disturb training
        model = blank_model(arch).requires_grad_(False).eval()
    if exactly_as:
        require_same_names(model, weights, exactly_as)
    for _, unit in filled_units(model, weights, device, dtype, may_grow=not exactly_as):
        if unit is not model:
            halve_frozen(unit, dtype)
    return model


def load_model(source: TrainedModel, device: torch.device, dtype: str) -> Model:
    """For sampling, evaluation and export, or as a teacher."""
    if source.model_code not in (None, code_marks()["model.py"]) and not source.arch.transformers:
        say(f"note: {source.name} was trained with another model.py; its launches.jsonl says which", sys.stderr)
    return frozen_model(source.arch, source.weights, device, dtype, exactly_as=source.name)


def unsharded(model: Model, config: TrainerConfig, device: torch.device, dtype: str) -> Model:
    """A model to generate with. Ranks finish at different lengths, which would deadlock FSDP, so it gets a copy."""
    if not config.parallel.sharded:
        return model

    def read(tensor: Tensor) -> Tensor:
        return whole(tensor.detach()).cpu()

    weights: Weights = {plain_name(name): partial(read, tensor) for name, tensor in stored_tensors(model).items()}
    if config.adapter.lora_rank:
        from hf.merging import merge_adapter

        adapter = {name: value for name, value in weights.items() if is_adapter(name) and ".pissa_" not in name}
        weights = merge_adapter(weights, adapter, config.adapter.scale, model.arch)
    return frozen_model(model.arch, weights, device, dtype)
