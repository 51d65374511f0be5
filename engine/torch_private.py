"""Every use of a name that torch keeps private. tests/test_torch_private.py fails when torch moves one."""

import functools
import importlib
import inspect
import logging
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


def watch_compiler(notice: logging.Filter, may_fall_back: bool) -> None:
    """`notice` sees the log in which the compiler gives up on a function."""
    importlib.import_module("torch._dynamo").config.suppress_errors = may_fall_back
    importlib.import_module("torch._dynamo").config.recompile_limit = 32  # two kinds of block, for each bucket
    # It would cut each block's graph to the size of DDP's buckets. Compiling by blocks already lets DDP overlap.
    importlib.import_module("torch._dynamo").config.optimize_ddp = False
    # Left to the first backward pass, a failure could no longer fall back.
    importlib.import_module("torch._functorch.config").force_non_lazy_backward_lowering = may_fall_back  # type: ignore[attr-defined]
    logging.getLogger("torch._dynamo.convert_frame").filters = [notice]


def generate_code(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """What torch.compile does with a traced graph by default."""
    return importlib.import_module("torch._dynamo").lookup_backend("inductor")(graph, inputs)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def local(tensor: Any) -> Tensor:
    """This rank's shard itself, not a copy; or the tensor, if it is not sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def sparse_parts(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """An embedding's sparse gradient as row numbers and values, with repeats: to merge them, a GPU would wait."""
    return gradient._indices()[0], gradient._values()


def leave_out_of_ddp(model: torch.nn.Module, name: str) -> None:
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [name])


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)
