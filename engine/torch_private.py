"""Every use of a name that torch keeps private. tests/test_torch_private.py fails when torch moves one."""

import functools
import importlib
import inspect
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor

Kind = TypeVar("Kind", bound=type[torch.optim.Optimizer])


@functools.cache
def quick_start(kind: Kind) -> Kind:
    """The same optimiser class, without torch's decorators that import the compiler: that takes seconds."""
    methods = {
        "add_param_group": inspect.unwrap(kind.add_param_group),
        "zero_grad": inspect.unwrap(kind.zero_grad),
        "step": torch.no_grad()(inspect.unwrap(kind.step)),
    }
    return type(kind.__name__, (kind,), methods)  # type: ignore[return-value]


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def run_eagerly_if_compiling_fails() -> None:
    importlib.import_module("torch._dynamo").config.suppress_errors = True  # the failure is still logged


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def local(tensor: Any) -> Tensor:
    """This rank's shard itself, not a copy; or the tensor, if it is not sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)
