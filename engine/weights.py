"""A model's weights and buffers by name: which are stored, whether stored ones fit, and reading one in."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from engine.sharding import first_row, saved_here
from engine.torch_private import local
from model import Model
from storage.tensors import Weights
from storage.trained import BY_TOKEN, TrainedModel, is_adapter, plain_name
from utils import UserError, name_list


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, and the buffers that torch would save."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    if buffers := dict(model.named_buffers()):
        persistent = model.state_dict(keep_vars=True)
        tensors |= {name: buffer for name, buffer in buffers.items() if name in persistent}
    return tensors


def differences(model: nn.Module, weights: Weights) -> tuple[list[str], list[str]]:
    """The names that only the model has, and those that only `weights` has. An adapter is added later."""
    new = [name for name in stored_tensors(model) if name not in weights]
    known = {*model.state_dict(keep_vars=True), *dict(model.named_buffers())}
    return new, [name for name in weights if name not in known and not is_adapter(name)]


def require_same_names(model: nn.Module, weights: Weights, where: str) -> None:
    new, unused = differences(model, weights)
    problems = []
    if new:
        problems.append(f"only model.py has {name_list(new)}")
    if unused:
        problems.append(f"only the stored model has {name_list(unused)}")
    if problems:
        raise UserError(
            f"{where} does not fit model.py: {', and '.join(problems)}; "
            f"undo the edit, or start a new run from the weights that fit, with init_from={where}"
        )


def refuse_random_buffers(model: Model) -> None:
    """One that is not saved is made anew by whoever loads the run, and must then come out the same."""
    stored = stored_tensors(model)
    if unsaved := {name: buffer for name, buffer in model.named_buffers() if name not in stored}:
        again = type(model)(model.arch, blank=True)
        same = partial(torch.allclose, rtol=0, atol=0, equal_nan=True)
        if names := [name for name, buffer in unsaved.items() if not same(buffer, again.get_buffer(name))]:
            raise UserError(f"no checkpoint would hold the random {name_list(names)}; drop its persistent=False")


def read_weight(name: str, weights: Weights, shape: torch.Size, may_grow: bool = False) -> Tensor:
    """With `may_grow`, added tokens start as the mean of the others."""
    value = weights[name]()
    if may_grow and name in BY_TOKEN and len(value) < shape[0]:
        value = value.float()
        value = torch.cat((value, value.mean(0).expand(shape[0] - len(value), *shape[1:])))
    if value.numel() == shape.numel() == 1:  # FSDP gives a scalar one dimension
        value = value.reshape(shape)
    if value.shape != shape:
        raise UserError(
            f"the stored {name} is {list(value.shape)}, but model.py and the config make it {list(shape)}; "
            "undo the change, or give the weight a new name to start it afresh with init_from=RUN"
        )
    return value


def frozen_weights(model: Model, start: TrainedModel | None) -> list[str]:
    """Those that are still as the starting model has them, which checkpoints can therefore leave out."""
    names = [plain_name(name) for name, weight in model.named_parameters() if not weight.requires_grad]
    grown = BY_TOKEN if start and model.arch.vocab_size > start.arch.vocab_size else ()
    return [name for name in names if start and name in start.weights and name not in grown]


def model_shards(model: nn.Module, skip: Collection[str]) -> dict[str, Tensor]:
    """What this rank must save."""
    tensors = {name: tensor for name, tensor in stored_tensors(model).items() if plain_name(name) not in skip}
    return {f"{name}@{first_row(tensor)}": local(tensor) for name, tensor in tensors.items() if saved_here(tensor)}
