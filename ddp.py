"""Several ranks, each with the whole model: how they find each other, also after a restart, and share the work."""

import atexit
import math
import os
import time
import uuid
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from model import Model
from optim import Muon, Strategy, orthogonalize
from trainer_config import TrainerConfig, TrainingConfig
from utils import UserError, command, gather, rank, require, world_size

# gloo's threads need the interpreter to let go of their last tensors, and abort the process if that is closing.
if world_size() > 1:
    atexit.register(time.sleep, 0.2)


def join_ranks(config: TrainerConfig, device: torch.device, on_exit: ExitStack) -> Any:
    """Returns the class of the run's strategy."""
    if device.type == "mps" or (config.backend == "nccl" and device.type != "cuda"):
        raise UserError(f"ranks on {device.type} need device=cpu and backend=auto")
    strategy = Ddp if config.strategy == "ddp" else require("engine.sharding:choose_strategy")(config, device)
    # Host numbers travel by gloo even beside nccl, so that they never wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and config.backend != "gloo" else "gloo"
    timeout = timedelta(seconds=config.timeout)
    dist.init_process_group(backend, store=fresh_store(timeout), rank=rank(), world_size=world_size(), timeout=timeout)
    # After a failure, another rank may never answer.
    on_exit.push(lambda failed, *_: None if failed and world_size() > 1 else dist.destroy_process_group())
    strategy.save_group = dist.new_group(timeout=timeout, backend="gloo")
    return strategy


def fresh_store(timeout: timedelta) -> dist.Store:
    """torchrun's store, without what the ranks before a restart left in it."""
    if world_size() == 1:
        return dist.HashStore()
    store = next(dist.rendezvous("env://", timeout=timeout))[0]
    return dist.PrefixStore(agree_on_attempt(store, timeout.total_seconds()), store)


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


def train_command() -> str:
    """That of this job."""
    ranks, per_node, train = world_size(), int(os.getenv("LOCAL_WORLD_SIZE", 1)), command("train")
    nodes = "--standalone" if ranks == per_node else f"--nnodes={ranks // per_node} RENDEZVOUS_FLAGS"
    script = train.removeprefix("python ") if train.startswith("python ") else f"-m {train}"
    return f"torchrun {nodes} --nproc_per_node={per_node} {script}"


def from_all_ranks(mine: Tensor, length: int) -> Tensor:
    """Every rank's rows end to end, each padded with zeros to `length`."""
    mine = F.pad(mine, (0, 0) * (mine.ndim - 1) + (0, length - len(mine))).contiguous()
    everyone = mine.new_empty(world_size(), *mine.shape)
    dist.all_gather(list(everyone), mine)
    return everyone.flatten(0, 1)


class SharedMuon(Muon):
    """Each matrix is orthogonalised by one rank, for all. Ranks exchange only the table's rows that they read."""

    ranks = world_size()

    def orthogonal(self, directions: list) -> Any:
        each = math.ceil(len(directions) / self.ranks)
        return from_all_ranks(orthogonalize(torch.stack(directions)[rank() * each :][:each], self.cfg), each)

    def step_table(self, table: Any, lr: float) -> None:
        if table.grad.is_sparse:  # NCCL has no sparse all-reduce
            rows, values = table.grad._indices()[0], table.grad._values() / self.ranks
            longest = max(gather(len(rows)))
            rows, values = from_all_ranks(rows, longest), from_all_ranks(values, longest)
            table.grad = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)
        super().step_table(table, lr)


def keep_in_bucket(place: Any, weight: Tensor) -> None:
    """DDP moves a gradient there only in a step's last micro-batch, and until then would hold it twice.

    Zeroing gradients in place would not do: a weight that a step does not reach must have none, or it would decay.
    """
    weight.grad = place.copy_(weight.grad)


class Ddp(Strategy):
    """Gradients are averaged over the ranks during the backward pass."""

    muon = SharedMuon

    def __init__(self, model: Model, cfg: TrainingConfig, device: torch.device) -> None:
        super().__init__(model, cfg, device)
        averaged = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if model.embed_ngrams and model.embed_ngrams.sparse:
            averaged.pop("embed_ngrams.weight", None)
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["embed_ngrams.weight"])
        may_idle = bool(model.arch.transformers)  # other families' models may have weights that a batch does not reach
        self.wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=may_idle)

        # DDP lays out its buckets anew after its first pass. Two passes of a stand-in settle them before any step.
        with patch.object(model, "forward", lambda: sum(map(torch.sum, averaged.values()))):
            for _ in range(2):
                model.zero_grad()
                self.wrapped().backward()
        for weight in averaged.values():
            weight.register_post_accumulate_grad_hook(partial(keep_in_bucket, weight.grad))
