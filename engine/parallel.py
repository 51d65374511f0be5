"""Many ranks: joining them, DDP and FSDP, and reading tensors that may be sharded."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer_config import ParallelConfig, TrainerConfig
from utils import UserError, rank, world_size


def join_ranks(config: TrainerConfig, device: torch.device) -> None:
    if dist.is_initialized() or (world_size() == 1 and not config.parallel.sharded):
        return
    if device.type == "mps" or (config.training.backend == "nccl" and device.type != "cuda"):
        raise UserError(f"ranks on {device.type} need device=cpu and backend=auto")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and config.training.backend != "gloo" else "gloo"
    timeout = timedelta(seconds=config.parallel.timeout)
    store: dist.Store = dist.HashStore()
    if world_size() > 1:
        store = next(dist.rendezvous("env://", timeout=timeout))[0]
        store = dist.PrefixStore(agree_on_attempt(store, config.parallel.timeout), store)
    dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout)


def agree_on_attempt(store: dist.Store, timeout: float) -> str:
    """A name that these ranks share and no earlier ones had.

    torchrun's store outlives a restart with the dead ranks' addresses in it, and its count of restarts differs
    between nodes. So each rank posts a fresh question, and rank 0 answers until all have heard.
    """
    mine, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if rank():
        store.set(f"question/{rank()}", mine)
        name = store.get(f"answer/{mine}").decode()
        store.add(f"heard/{name}", 1)
        return name
    while store.add(f"heard/{mine}", 0) < world_size() - 1:
        if time.monotonic() > deadline:
            raise UserError(f"not all {world_size()} ranks started within {timeout:g} s; see the other nodes' output")
        for question in (f"question/{other}" for other in range(1, world_size())):
            if store.check([question]):
                store.set(f"answer/{store.get(question).decode()}", mine)
        time.sleep(0.05)
    return mine


def leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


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


def shard(unit: nn.Module, cfg: ParallelConfig, mesh: Any) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cfg.offload else OffloadPolicy()
    fully_shard(unit, mesh=mesh, reshard_after_forward=cfg.strategy != "zero2", offload_policy=offload)


def reshard(model: nn.Module) -> None:
    """A forward pass without a backward pass leaves FSDP's weights gathered."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def wrap(model: nn.Module, cfg: ParallelConfig) -> nn.Module:
    """The module to call in training. A sharded model has been wrapped in place as it was built."""
    if world_size() == 1 or cfg.sharded:
        return model
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


@contextmanager
def gradient_sync(model: nn.Module, enabled: bool) -> Iterator[None]:
    """DDP averages gradients only after a step's last micro-batch. FSDP always does, to keep them sharded."""
    if isinstance(model, DistributedDataParallel) and not enabled:
        with model.no_sync():
            yield
    else:
        yield


def clip_gradients(parameters: list[nn.Parameter], limit: float) -> Tensor:
    """Scale the gradients down to a norm of `limit` (0: leave them), and return the norm over all shards."""
    grads = [p.grad for p in parameters if p.grad is not None]
    shards = [local(grad) for grad in grads]
    norm = torch.nn.utils.get_total_norm(shards).float()
    if mesh := getattr(grads[0], "device_mesh", None):
        squared = norm.square().to(mesh.device_type)
        dist.all_reduce(squared, group=mesh.get_group(mesh.ndim - 1))
        norm = squared.sqrt().to(norm.device)
    if limit:
        torch._foreach_mul_(shards, (limit / (norm + 1e-6)).clamp(max=1.0))
    return norm


# FSDP's tensors are split by rows. These four treat them and plain tensors alike, and spare a plain run
# the slow import of torch.distributed.tensor.


def local(tensor: Any) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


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
