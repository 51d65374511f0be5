"""From an Architecture to a model that is ready to use.

A model is filled, adapted and sharded one block at a time, so with sharding no rank ever holds all of it.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute

from engine import parallel
from engine.checkpoint import Checkpoint
from engine.run import Run
from engine.source import Source, is_adapter, merge_adapter, plain_name
from hf import lora as adapters
from layers.head import compile_head
from model import Model
from storage.tensors import Weights
from trainer_config import Architecture
from utils import UserError, seed_from


def empty_model(arch: Architecture) -> Model:
    with torch.device("meta"):
        return Model(arch)


def units(model: Model) -> Iterator[tuple[str, nn.Module, list[str]]]:
    """Each block and then the model itself, with its prefix and the names of the weights that it alone holds."""
    rest = [name for name, _ in model.named_parameters() if not name.startswith("layers.")]
    for index, block in enumerate(model.layers):
        yield f"layers.{index}.", block, [f"layers.{index}.{name}" for name, _ in block.named_parameters()]
    yield "", model, rest


def fill(model: Model, name: str, weights: Weights, seed: int, device: torch.device, dtype: torch.dtype) -> None:
    """Give one weight its value. A new weight has a generator to itself, so no strategy changes what it draws."""
    empty = model.get_parameter(name)
    if name in weights:
        value = weights[name]()
    else:
        value = model.initial_value(name, empty.shape, torch.Generator().manual_seed(seed_from(seed, name)))
    if name in ("embed_tokens.weight", "lm_head.weight") and len(value) < len(empty):  # added tokens start as the mean
        value = torch.cat((value.float(), value.float().mean(0).expand(len(empty) - len(value), -1)))
    if value.shape != empty.shape:
        raise UserError(
            f"the stored {name} is {list(value.shape)}, but the model's config makes it {list(empty.shape)}"
        )
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, nn.Parameter(value.to(device, dtype).contiguous(), empty.requires_grad))


def halve_frozen(unit: nn.Module, dtype: str) -> None:
    """Autocast would make this same half-precision copy of a frozen matrix at every use."""
    for module in unit.modules():
        if dtype in ("bfloat16", "float16") and type(module) is nn.Linear and not module.weight.requires_grad:
            module.to(getattr(torch, dtype))


def frozen_model(arch: Architecture, weights: Weights, device: torch.device, dtype: str) -> Model:
    """A whole model that will not be trained: for sampling and export, or as a reference or teacher."""
    model = empty_model(arch).requires_grad_(False).eval()
    for prefix, unit, names in units(model):
        for name in names:
            fill(model, name, weights, 0, device, torch.bfloat16 if dtype == "pure_bfloat16" else torch.float32)
        if prefix:
            halve_frozen(unit, dtype)
    return model.to(device)


def load_model(source: Source, device: torch.device, dtype: str) -> Model:
    return frozen_model(source.arch, source.weights, device, dtype)


def reference_model(run: Run, policy: Model, device: torch.device, dtype: str) -> Model:
    """The model as it was before the first step. Under a new LoRA adapter that is still there, and is shared."""
    base, cfg = run.keep("base"), run.config.adapter
    only_adapter = {is_adapter(name) for name, p in policy.named_parameters() if p.requires_grad} == {True}
    arch = policy.arch.model_copy(update={"dropout": 0.0})
    if not only_adapter or cfg.pissa or cfg.continue_adapter or run.config.parallel.sharded:
        return frozen_model(arch, base.weights, device, dtype)
    reference = empty_model(arch).eval()
    for name, _ in list(reference.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        theirs = policy.get_submodule(owner)
        if hasattr(theirs, "weight"):
            reference.set_submodule(owner, getattr(theirs, "base_layer", theirs))
        else:
            setattr(reference.get_submodule(owner), leaf, getattr(theirs, leaf))
    return reference


def plan_model(run: Run, arch: Architecture) -> Model:
    """The empty model, with what is frozen marked. The run learns which weights it can leave to its base."""
    model = empty_model(arch)
    start = run.start.weights if run.start else {}
    new = {name for name, _ in model.named_parameters() if name not in start and not name.endswith("_proj.bias")}
    new |= {"score.weight"}
    if run.config.adapter.freeze_decoder and not (start or run.resumed):
        raise UserError("freeze_decoder would freeze random weights; set init_from=RUN_OR_HUB_ID")
    adapters.freeze(
        model,
        run.config.adapter,
        new | ({"embed_tokens.weight", "lm_head.weight"} if run.config.data.add_tokens else set()),
        bool(start),
    )
    borrowed = {name for name, p in model.named_parameters() if not p.requires_grad and name in start}
    if borrowed:
        run.keep("base")
    run.borrowed = frozenset(borrowed)
    return model


def build_model(
    run: Run, model: Model, resume: Checkpoint | None, device: torch.device, dtype: str, compiled: bool
) -> None:
    """Fill the planned model in place: load, adapt, checkpoint activations, compile, shard."""
    config, start, seed = run.config, run.start, run.config.training.seed
    weights: Weights = dict(run.encoder)
    if start:
        weights |= start.unmerged | start.adapter if config.adapter.continue_adapter else start.weights
    if resume:
        saved = resume.tensors("model")
        weights |= {plain_name(name): partial(saved.__getitem__, name) for name in saved}
    if config.reward.downscale_weight and model.score is not None and "score.weight" not in weights:
        fill(model, "score.weight", {}, seed, device, torch.float32)
        weights["score.weight"] = partial(torch.mul, model.score.weight.detach(), 0.1)
    mesh = parallel.make_mesh(config.parallel, device) if config.parallel.sharded else None
    for prefix, unit, names in units(model):
        for name in names:
            fill(model, name, weights, seed, device, torch.bfloat16 if dtype == "pure_bfloat16" else torch.float32)
        if not prefix and model.vision is not None:
            model.vision.to(device)  # the encoder's buffers
        if prefix and config.adapter.lora_rank:
            adapters.add_lora(unit, prefix, config.adapter, weights, seed, device)
        if prefix and config.parallel.activation_checkpointing:
            unit.forward = partial(recompute, unit.forward, use_reentrant=False)
        if prefix and compiled:
            unit.compile()  # in place, so no name changes; all blocks share one compiled graph
        if mesh is not None:
            parallel.shard(unit, config.parallel, mesh)
        elif prefix:
            halve_frozen(unit, dtype)
    if compiled:
        compile_head()


def unsharded(model: Model, run: Run, device: torch.device, dtype: str) -> Model:
    """A model to generate with. Ranks finish at different lengths, which would deadlock FSDP, so it gets a copy."""
    if not run.config.parallel.sharded:
        return model

    def read(tensor: Tensor) -> Tensor:
        return parallel.whole(tensor.detach()).cpu()

    weights: Weights = {plain_name(name): partial(read, p) for name, p in model.named_parameters()}
    adapter = {name: value for name, value in weights.items() if is_adapter(name) and ".pissa_" not in name}
    return frozen_model(model.arch, merge_adapter(weights, adapter, run.config.adapter.scale), device, dtype)
