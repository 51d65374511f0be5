"""Any optimiser's state as named tensors and JSON, which load under any strategy and on any number of ranks.

    tensors   "WEIGHT/KEY@FIRST_ROW"   optimizer.state[weight][key], as this rank's rows of it
    values    "WEIGHT/KEY"             the same, where it is a number, a list or the like
              "group WEIGHT/KEY"       a setting of the group that this weight is the first of
              "state/KEY"              optimizer.state[key], where key is no weight
              "attribute/KEY"          optimizer.key
    both      "KEY:..."                all of these for another optimiser, which is optimizer.key or in that list

A setting or an attribute is saved once the optimiser has changed it, together with what it was at first. If a
resume's config starts it at another value, the config wins.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.checkpoint import Checkpoint
from engine.sharding import first_row, saved_here, sharded_like
from engine.torch_private import local
from trainer_config import Section
from utils import gather, warn

# Saved apart, or made anew at each launch.
NOT_SETTINGS = re.compile(r"group .*/(params|lr)|attribute/(state|param_groups|defaults|.*_hooks)")
CONSTANTS = (torch.dtype, torch.device, Section)
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class CannotSave(Exception):
    """A value that no checkpoint can hold, and what to keep in its place."""


class OptimizerState:
    """Saves and restores one optimiser. Make it before the first step, so that it sees the settings as built."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, prefix: str = "", partitioned: bool = False
    ) -> None:
        self.outer, self.prefix = optimizer, prefix
        is_zero1 = type(optimizer).__name__ == "ZeroRedundancyOptimizer"  # which wraps one of this rank's weights
        self.inner: Any = vars(optimizer)["optim"] if is_zero1 else optimizer
        self.partitioned = partitioned or is_zero1  # then no other rank has the state of this rank's weights
        self.names: dict[Any, str] = {p: name for name, p in model.named_parameters()}
        self.weights = {name: p for p, name in self.names.items()}
        self.device = local(next(iter(self.names))).device
        self.nested = [
            OptimizerState(model, other, f"{prefix}{key}[{index}]:", self.partitioned)
            for key, value in vars(self.inner).items()
            for index, other in enumerate(optimizers_in(value))
        ]
        self.at_first = {name: fingerprint(value) for name, value in self.settings().items()}
        self.reported: set[str] = set()

    def holders(self) -> dict[str, dict[str, Any]]:
        """The dicts that hold settings: each group, and the optimiser's attributes."""
        holders = {"attribute": vars(self.inner)}
        for index, group in enumerate(self.inner.param_groups):
            label = index if self.prefix else self.names[self.outer.param_groups[index]["params"][0]]
            holders[f"group {label}"] = group
        return holders

    def settings(self) -> dict[str, Any]:
        named = {f"{place}/{key}": value for place, holder in self.holders().items() for key, value in holder.items()}
        return {
            name: value for name, value in named.items() if not (NOT_SETTINGS.fullmatch(name) or optimizers_in(value))
        }

    def save(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors that this rank must write, and the other values of all ranks."""
        entries: dict[str, Any] = {}
        for owner, state in self.inner.state.items():
            if isinstance(owner, Tensor):
                entries |= {f"{self.names[owner]}/{key}": value for key, value in state.items()}
            else:
                entries[f"state/{owner}"] = state
        settings = self.settings()
        for name, value in settings.items():
            now = fingerprint(value)
            if now != self.at_first.get(name) or "<tensor" in now or "<object" in now:  # these may change in place
                entries[name] = value
        tensors: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        for name, value in entries.items():
            try:
                encoded = self.encode(name, value, tensors)
            except CannotSave as why:  # the rest of the run is still worth saving
                if name not in self.reported:
                    warn(f"the optimiser's {self.prefix}{name} is not saved, so a resume will not be exact; {why}")
                self.reported.add(name)
                continue
            if name in settings:
                values[name] = {"first": self.at_first.get(name), "now": encoded}
            elif encoded != {"tensor": name}:
                values[name] = encoded
        everyone: dict[str, Any] = {}
        for theirs in gather(values):
            everyone = theirs | everyone
        tensors = {self.prefix + name: tensor for name, tensor in tensors.items()}
        everyone = {self.prefix + name: value for name, value in everyone.items()}
        for nested in self.nested:
            more_tensors, more_values = nested.save()
            tensors |= more_tensors
            everyone |= more_values
        return tensors, everyone

    def encode(self, name: str, value: Any, tensors: dict[str, Tensor]) -> Any:
        """`value` as JSON, with its tensors moved into `tensors`."""
        if isinstance(value, Tensor) and value in self.names:
            return {"weight": self.names[value]}
        if isinstance(value, Tensor):
            of_a_weight = name.partition("/")[0] in self.weights
            if value.ndim and not of_a_weight and (self.partitioned or local(value) is not value):
                raise CannotSave("with this strategy, keep tensors in self.state[weight]")
            if (self.partitioned and of_a_weight) or saved_here(value):
                tensors[f"{name}@{first_row(value)}"] = local(value)
            return {"tensor": name}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is dict:
            return {"dict": self.encode(name, list(value.items()), tensors)}
        if type(value) in SEQUENCES.values():
            items = [self.encode(f"{name}[{index}]", item, tensors) for index, item in enumerate(value)]
            return {type(value).__name__: items}
        if type(value) is deque:
            return {"deque": self.encode(name, [list(value), value.maxlen], tensors)}
        raise CannotSave(f"keep tensors, numbers, text, lists or dicts, not a {type(value).__name__}")

    def load(self, checkpoint: Checkpoint) -> None:
        saved, values = checkpoint.tensors("optim"), checkpoint.manifest.get("optimizer", {})
        saved_weights = checkpoint.tensors("model")
        mine = {self.names[p] for group in self.inner.param_groups for p in group["params"]}
        holders = self.holders()

        def read(name: str) -> Tensor:
            owner, _, key = name.partition("/")
            value = saved[self.prefix + name]
            if owner not in self.weights:
                return value.to(self.device)
            weight = self.weights[owner]
            if weight.numel() == 1 and key != "step" and value.shape == saved_weights[owner].shape:
                value = value.reshape(weight.shape)  # FSDP gives a scalar one dimension
            if value.ndim and saved.dtypes[self.prefix + name] == saved_weights.dtypes[owner]:
                value = value.to(weight.dtype)  # a resume may change the dtype
            if value.shape == weight.shape and key != "step":
                return sharded_like(value, weight)
            # As in torch's load_state_dict: only a fused optimiser counts its steps on the device.
            on_host = key == "step" and not (self.inner.defaults.get("fused") or self.inner.defaults.get("capturable"))
            return value.to("cpu" if on_host else local(weight).device)

        plain_tensors = {name: {"tensor": name.removeprefix(self.prefix)} for name in saved if not name.endswith("]")}
        for full_name, encoded in (plain_tensors | values).items():
            if not full_name.startswith(self.prefix):
                continue
            name = full_name.removeprefix(self.prefix)
            place, _, key = name.partition("/")
            if place in mine:
                self.inner.state[self.weights[place]][key] = self.decode(encoded, read)
            elif place == "state":
                self.inner.state[key] = self.decode(encoded, read)
            elif place in holders and "now" in encoded and encoded["first"] == self.at_first.get(name):
                holders[place][key] = self.decode(encoded["now"], read)
        for whole_group, group in zip(self.outer.param_groups, self.inner.param_groups, strict=True):
            whole_group.update({key: value for key, value in group.items() if key != "params"})  # ZeRO-1 reads these
        for nested in self.nested:
            nested.load(checkpoint)

    def decode(self, encoded: Any, read: Callable[[str], Tensor]) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        ((kind, content),) = encoded.items()
        if kind == "weight":
            return self.weights[content]
        if kind == "tensor":
            return read(content)
        if kind == "dict":
            return dict(self.decode(content, read))
        if kind == "deque":
            return deque(*self.decode(content, read))
        return SEQUENCES[kind](self.decode(item, read) for item in content)


def optimizers_in(value: Any) -> list[torch.optim.Optimizer]:
    """As one that wraps another keeps it, or one that has another for each kind of weight."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.optim.Optimizer)]


def fingerprint(value: Any) -> str:
    """Enough to tell whether a setting has changed. Functions, such as torch's hooks, go by their type."""
    if isinstance(value, Tensor):
        return "<weight>" if isinstance(value, nn.Parameter) else f"<tensor {list(value.shape)}>"
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return repr(value)
    if isinstance(value, dict):
        return fingerprint(list(value.items()))
    if isinstance(value, list | tuple | set | deque):
        return f"[{', '.join(map(fingerprint, value))}]"
    return type(value).__name__ if callable(value) or isinstance(value, CONSTANTS) else "<object>"
