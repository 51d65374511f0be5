"""train.py with one fast path switched off or forced on, or profiled: python -m bench.switches SWITCH [ARGUMENTS]"""

import itertools
import json
import runpy
import sys
import textwrap
from collections.abc import Callable

import torch
from torch.distributed import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import model as model_file
from engine import compiling, fusion, hardware, kernels, optimizers
from layers import documents
from layers.trust import trusted
from model import Model
from trainer_config import TrainerConfig
from utils import HOME, say

PROFILED = "profile: "  # starts each line of its table


def dense_mask() -> None:
    documents.without_mask = lambda positions: None


def experts(grouped: bool) -> None:
    choose_kernels = kernels.choose_kernels

    def choose(model: Model, config: TrainerConfig, device: torch.device, dtype: str, fixed_shapes: bool) -> None:
        choose_kernels(model, config, device, dtype, fixed_shapes)
        trusted.clear()
        if grouped:
            trusted["grouped"] = device.type

    kernels.choose_kernels = choose


def muon_on_every_rank() -> None:
    optimizers.ranks_sharing = lambda weight: 1


def adamw_for_muon() -> None:
    """At `muon_lr`. Unlike `optimizer=adamw`, this leaves the n-gram table its own rule."""
    optimizers.Muon.step_muon = optimizers.Muon.step_adamw  # type: ignore[method-assign]


def fused_attention() -> None:
    model_file.SHORT_ROW = 0


def untuned() -> None:
    hardware.tune = lambda *_: None  # type: ignore[assignment]


def tensor_by_tensor() -> None:
    zero = optim.ZeroRedundancyOptimizer
    optim.ZeroRedundancyOptimizer = lambda *given, **_: zero(*given)  # type: ignore


def blocks_only() -> None:
    compiling.block_options = lambda *_: {}  # type: ignore[assignment]
    compiling.compile_the_rest = lambda *_: None  # type: ignore[assignment]


def merged_products() -> None:
    compiling.block_options = lambda *_: {"backend": fusion.compile_merged}  # type: ignore[assignment]


def transformers_modules() -> None:
    from hf import configs

    configs.LLAMA_FAMILY = ()  # type: ignore[assignment]


def profile() -> None:
    """Of one update, from the optimiser's fifth step to its sixth."""
    profiler, steps = torch.profiler.profile(), itertools.count(1)

    def after_step(*_: object) -> None:
        step, on_gpu = next(steps), torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        if step == 5:
            profiler.start()
        if step == 6:
            profiler.stop()
            order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
            say(textwrap.indent(profiler.key_averages().table(order, row_limit=30), PROFILED))

    register_optimizer_step_post_hook(after_step)


SWITCHES: dict[str, Callable[[], None]] = {
    "none": lambda: None,
    "profile": profile,
    "transformers_modules": transformers_modules,
    "dense_mask": dense_mask,
    "experts_in_turn": lambda: experts(grouped=False),
    "experts_grouped": lambda: experts(grouped=True),
    "muon_on_every_rank": muon_on_every_rank,
    "adamw_for_muon": adamw_for_muon,
    "fused_attention": fused_attention,
    "untuned": untuned,
    "tensor_by_tensor": tensor_by_tensor,
    "blocks_only": blocks_only,
    "merged_products": merged_products,
}

if __name__ == "__main__":
    SWITCHES[sys.argv[1]]()
    runpy.run_path(str(HOME / "train.py"))["main"](sys.argv[2:])
    say(json.dumps({"GPU GB": torch.cuda.max_memory_allocated() / 1e9} if torch.cuda.is_initialized() else {}))
