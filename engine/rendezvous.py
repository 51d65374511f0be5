"""How ranks find each other, also after a restart, and what is said when they lose each other."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from utils import UserError, rank, world_size


def pick_backend(name: str, device: torch.device) -> str:
    """Host numbers travel by gloo even beside nccl, so that they never wait for the GPU."""
    if device.type == "mps" or (name == "nccl" and device.type != "cuda"):
        raise UserError(f"ranks on {device.type} need device=cpu and backend=auto")
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and name != "gloo" else "gloo"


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


@contextmanager
def explain_lost_rank() -> Iterator[None]:
    """It comes from a machine and not from a bug, so it gets one line."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" in str(error) or isinstance(error, dist.DistError):
            reason = str(error)[-160:]
            raise UserError(f"lost contact with another rank ({reason}); go on with init_from=resume") from None
        raise
