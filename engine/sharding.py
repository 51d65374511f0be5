"""Sharding a model (FSDP) or its optimiser (ZeRO-1) over ranks, and reading tensors that may be sharded."""

import math
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp import Ddp
from model import Model
from optim import Muon, Strategy, orthogonalize
from trainer_config import ParallelConfig, TrainerConfig, TrainingConfig
from utils import UserError, gather, say, tune, world_size


def is_sharded(config: TrainerConfig) -> bool:
    """Whether the model's weights are."""
    return config.strategy in ("zero2", "zero3", "hybrid")


def choose_strategy(config: TrainerConfig, device: torch.device) -> type[Strategy]:
    if not is_sharded(config):
        if world_size() == 1:
            say("note: parallel.strategy does nothing without several ranks")
        return Zero1 if world_size() > 1 else Strategy
    if config.optimizer == "adafactor" or config.quantize:
        what = "quantised weights cannot be sharded" if config.quantize else "adafactor needs whole matrices"
        raise UserError(f"{what}: use zero1, not strategy={config.strategy}")
    tune(device, keep=2**20)  # gathered blocks that are kept would undo the saving
    return Offloaded if config.offload else Fsdp


def make_mesh(cfg: ParallelConfig, device: torch.device) -> Any:
    """Ranks in a row share one copy of the model: all of them, or for `hybrid` those of one node."""
    if cfg.strategy != "hybrid":
        return dist.DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if world_size() % per_node:
        raise UserError("strategy=hybrid needs equally many ranks on each node; use zero3")
    grid, timeout = torch.arange(world_size()).view(-1, per_node), timedelta(seconds=cfg.timeout)
    groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout)[0] for lines in (grid.T, grid)]
    return dist.DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("nodes", "ranks"))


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


def whole(tensor: Any) -> Tensor:
    """FSDP's tensors are split by rows. A plain one stays as it is."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "device_mesh") else tensor


class ShardedMuon(Muon):
    """Each matrix goes whole to one rank, which orthogonalises it and sends each of the others its rows."""

    ranks = world_size()

    def orthogonal(self, directions: list) -> Any:
        from torch.distributed.tensor import Shard

        by_rows: Any = torch.stack(directions)
        mesh, device, placements = by_rows.device_mesh, by_rows.device, by_rows.placements
        by_matrix = by_rows.to(mesh.device_type).redistribute(mesh, [*placements[:-1], Shard(0)])
        mine = by_matrix.to_local()
        mine.copy_(orthogonalize(mine, self.cfg))
        return by_matrix.redistribute(mesh, placements).to(device).unbind()


class Fsdp(Strategy):
    """ZeRO 2 and 3, on a model that engine/build.py has sharded. Gradients are averaged after each micro-batch."""

    muon = ShardedMuon
    allows_sparse = False

    def clip(self, weights: list) -> Tensor:
        return whole(super().clip(weights))

    def shards(self, tensors: dict) -> dict:
        """Of several copies of a shard, the first is written."""
        mine: dict = {}
        for name, tensor in tensors.items():
            if not hasattr(tensor, "device_mesh"):
                mine |= super().shards({name: tensor})
                continue
            *node, place = tensor.device_mesh.get_coordinate()
            first_row = place * math.ceil(len(tensor) / tensor.device_mesh.shape[-1])
            if first_row < len(tensor) and not any(node):
                mine[f"{name}@{first_row}"] = tensor.to_local()
        return mine

    def placed(self, value: Tensor, weight: Any) -> Tensor:
        """This rank's part of a stored tensor of the optimiser. What has a row for each of the weight's is sharded."""
        if weight is None or value.shape[:1] != weight.shape[:1]:
            return value
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None).to(weight.device)


class Offloaded(Fsdp):
    """The shards are in host memory."""

    def __init__(self, model: Model, cfg: TrainingConfig, device: torch.device) -> None:
        super().__init__(model, cfg, torch.device("cpu"))
        # The scale stays where it is first used. From a GPU, it would reach the gradients without being awaited.
        self.scaler.scale(torch.zeros(()))


class Zero1(Ddp):
    """Each rank has an optimiser for its own share of the weights, and after a step sends them out in one piece."""

    muon: Any = Muon
    allows_sparse = False

    def __init__(self, model: Model, cfg: TrainingConfig, device: torch.device) -> None:
        super().__init__(model, cfg, device)
        self.local_optimizer = self.optimizer.optim

    def make_optimizer(self, groups: list[dict]) -> Any:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        aligned = all(weight.nbytes % 16 == 0 for group in groups for weight in group["params"])  # as kernels assume
        return ZeroRedundancyOptimizer(groups, super().make_optimizer, parameters_as_bucket_view=aligned)  # type: ignore[arg-type]

    def shards(self, tensors: dict) -> dict:
        own = tuple(f"/state/{name}/" for name in self.local_names().values())
        return super().shards(tensors) | {f"{name}@0": tensors[name] for name in tensors if name.startswith(own)}

    def optimizer_state(self) -> tuple[dict, dict]:
        values, tensors = super().optimizer_state()
        for theirs in gather(values["state"]):
            values["state"] = theirs | values["state"]
        return values, tensors
