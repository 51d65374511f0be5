"""This machine: which device and precision to use, and how its allocator is set."""

import ctypes
import platform
from typing import Any

import torch

from engine.torch_private import cpu_has_bfloat16
from utils import UserError, world_size


def pick_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device that `name` stands for. Under torchrun, each of a node's ranks has the GPU of its `local_rank`."""
    available: dict[str, Any] = {"cuda": torch.cuda, "mps": torch.backends.mps, "cpu": torch.cpu}
    if name == "auto":
        kinds = ["cuda", "mps", "cpu"] if world_size() == 1 else ["cuda", "cpu"]
        name = next(kind for kind in kinds if available[kind].is_available())
    device = torch.device(name)
    if not available[device.type].is_available():
        raise UserError(f"device={name}, but torch finds no such device here; use device=auto")
    if device.type != "cuda":
        return device
    index = (device.index or 0) if local_rank is None else local_rank
    if index >= torch.cuda.device_count():
        raise UserError(f"GPU {index} is asked for, but {torch.cuda.device_count()} are visible; start fewer ranks")
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> str:
    """Resolve `auto` by what the hardware does natively: emulated bfloat16 is slower than float32."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    return "bfloat16" if device.type == "cpu" and cpu_has_bfloat16() else "float32"


def autocast(device: torch.device, dtype: str) -> torch.autocast:
    half = torch.float16 if dtype == "float16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=dtype != "float32")


def loss_scaler(device: torch.device, dtype: str, offload: bool) -> torch.GradScaler:
    """It keeps small gradients from vanishing in float16, and otherwise does nothing."""
    home = torch.device("cpu") if offload else device
    scaler = torch.GradScaler(home.type, enabled=dtype == "float16")
    # The scale stays where it is first used. From a GPU, it would reach offloaded gradients without being awaited.
    if offload:
        scaler.scale(torch.zeros(()))
    return scaler


def tune(device: torch.device, sharded: bool = False) -> None:
    """Process-wide settings that trade memory for speed."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # see engine/kernels.py
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default each large tensor is fetched from the kernel and handed back, and page faults take much of a step.
        # But whoever shards is short of memory, and the gathered blocks that are kept would undo the saving.
        keep = 1 << (20 if sharded else 30)
        for option, value in ((-1, keep), (-3, keep), (1, 0)):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MXFAST
            ctypes.CDLL(None).mallopt(option, value)
