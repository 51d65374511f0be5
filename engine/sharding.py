"""Sharding a model (FSDP) or its optimiser (ZeRO-1) over ranks, and reading tensors that may be sharded."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.torch_private import local, scale_all
from trainer_config import ParallelConfig
from utils import UserError, rank, world_size


def make_mesh(cfg: ParallelConfig, device: torch.device) -> Any:
    """Ranks in a row share one copy of the model: all of them, or for `hybrid` those of one node."""
    from torch.distributed.device_mesh import DeviceMesh

    if cfg.strategy != "hybrid":
        return DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if world_size() % per_node:
        raise UserError(f"strategy=hybrid needs equally many ranks on each node, and {socket.gethostname()} differs")
    grid, timeout = torch.arange(world_size()).view(-1, per_node), timedelta(seconds=cfg.timeout)
    groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout)[0] for lines in (grid.T, grid)]
    return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("nodes", "ranks"))


def shard(unit: nn.Module, cfg: ParallelConfig, mesh: Any, dtype: str) -> None:
    """Under bfloat16 the weights travel in that type. Their shards, and the sum of the gradients, stay in float32."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cfg.offload else OffloadPolicy()
    precision = MixedPrecisionPolicy()
    if dtype == "bfloat16":  # inputs keep their types: rounding the targets' weights would change the loss
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for weight in unit.parameters():
        if weight.ndim == 0:  # FSDP splits by rows, and refuses a scalar
            weight.data = weight.data[None]
    reshards = cfg.strategy != "zero2"
    fully_shard(unit, mesh=mesh, reshard_after_forward=reshards, mp_policy=precision, offload_policy=offload)


def reshard(model: nn.Module) -> None:
    """A forward pass without a backward pass leaves FSDP's weights gathered."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


# FSDP's tensors are split by rows. These treat them and plain tensors alike, and spare a plain run
# the slow import of torch.distributed.tensor.


def first_row(tensor: Any) -> int:
    mesh = getattr(tensor, "device_mesh", None)
    return mesh.get_coordinate()[-1] * -(-len(tensor) // mesh.shape[-1]) if mesh else 0


def whole(tensor: Any) -> Tensor:
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "device_mesh") else tensor


def sharded_like(value: Tensor, like: Tensor) -> Tensor:
    """This rank's part of `value`, placed as `like` is."""
    if not hasattr(like, "device_mesh"):
        return value.to(like.device)
    part = torch.empty_like(like, dtype=value.dtype)
    local(part).copy_(value[first_row(like) :][: len(local(like))])
    return part


def saved_here(tensor: Any) -> bool:
    """Whether this rank writes its part of `tensor` to a checkpoint. Of several copies, the first is written."""
    if not hasattr(tensor, "device_mesh"):
        return rank() == 0
    return len(local(tensor)) > 0 and not any(tensor.device_mesh.get_coordinate()[:-1])


def clip_shards(parameters: list[nn.Parameter], limit: float) -> Tensor:
    """clip_grad_norm_ for sharded gradients, which may be offloaded. A `limit` of 0 only measures their norm."""
    grads: list[Any] = [p.grad for p in parameters if p.grad is not None]
    shards, mesh = [local(grad) for grad in grads], grads[0].device_mesh
    squared = torch.nn.utils.get_total_norm(shards).float().square().to(mesh.device_type)
    dist.all_reduce(squared, group=mesh.get_group(mesh.ndim - 1))
    norm = squared.sqrt().to(shards[0].device)
    if limit:
        scale_all(shards, (limit / (norm + 1e-6)).clamp(max=1.0))
    return norm


def zero1(groups: Any, make_optimizer: Callable[[Any], torch.optim.Optimizer]) -> torch.optim.Optimizer:
    """Each rank makes an optimiser of its own share of the parameters, and after a step sends them out in one piece."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    groups = [group | {"partitioned": True} for group in groups]  # so the optimiser must not talk to other ranks
    aligned = all(weight.nbytes % 16 == 0 for group in groups for weight in group["params"])  # as kernels assume
    return ZeroRedundancyOptimizer(groups, make_optimizer, parameters_as_bucket_view=aligned)  # type: ignore[arg-type]
