"""Work on whole matrices that every rank needs the result of, done once for each matrix."""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def ranks_sharing(weight: Any) -> int:
    """Those that hold a copy of it, or under FSDP a part."""
    if hasattr(weight, "device_mesh"):
        return weight.device_mesh.shape[-1]
    return dist.get_world_size() if dist.is_initialized() else 1


def share_out(work: Callable[[Tensor], Tensor], matrices: Tensor, like: Any) -> Tensor:
    """`work(matrices)`, for a stack (N, rows, columns) of which each is placed as the weight `like` is."""
    ranks = ranks_sharing(like)
    count, my_rows, columns = matrices.shape
    each = math.ceil(count / ranks)  # the last ranks may get matrices of zeros
    if not hasattr(like, "device_mesh"):
        mine = matrices[dist.get_rank() * each :][:each]
        done = work(F.pad(mine, (0, 0, 0, 0, 0, each - len(mine)))).contiguous()
        everyone = done.new_empty(ranks * each, my_rows, columns)
        dist.all_gather(list(everyone.split(each)), done)
        return everyone[:count]

    def swap(parts: Tensor) -> Tensor:
        """Part r of (ranks, ...) goes to rank r, and what came from rank r takes its place."""
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(
            received, parts.contiguous(), group=like.device_mesh.get_group(like.device_mesh.ndim - 1)
        )
        return received

    rows, most_rows = len(like), math.ceil(len(like) / ranks)
    padded = F.pad(matrices.to(like.device_mesh.device_type), (0, 0, 0, most_rows - my_rows, 0, ranks * each - count))
    whole = swap(padded.unflatten(0, (ranks, each))).transpose(0, 1).flatten(1, 2)[:, :rows]
    done = F.pad(work(whole), (0, 0, 0, ranks * most_rows - rows))
    mine = swap(done.unflatten(1, (ranks, most_rows)).transpose(0, 1)).flatten(0, 1)
    return mine[:count, :my_rows].to(matrices.device)
