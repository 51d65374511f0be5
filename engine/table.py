"""Training the n-gram table at a cost that follows the rows that a step reads, and not the table's size.

The rule is Adagrad with one sum for each row. Most rows are read only a few times in a run, so a row's first gradients
should move it far, and its thousandth hardly at all. No number is read on the host, so a GPU never waits.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from engine.torch_private import leave_out_of_ddp, local, sparse_parts
from model import Model
from trainer_config import TrainerConfig
from utils import gather, world_size

DAMPING = 16.0  # a row starts as if it had had this many usual gradients
MEMORY = 0.99  # what is left of each sum after a step


def choose_gradient(model: Model, config: TrainerConfig, device: torch.device) -> None:
    """Make the table's gradient sparse where that pays. The update is the same either way.

    A step that reads more rows than the table has is cheaper with a dense gradient, and ZeRO and FSDP need one.
    """
    cfg, parallel = config.training, config.parallel
    reads = cfg.rows_per_step * cfg.block_size * (model.arch.ngram - 1)
    whole = not parallel.sharded and (parallel.strategy == "ddp" or world_size() == 1)
    able = whole and config.adapter.trains_whole_decoder and device.type != "mps"
    if able and model.embed_ngrams is not None and reads < model.arch.ngram_rows:
        model.embed_ngrams.sparse = True
        leave_out_of_ddp(model, "embed_ngrams.weight")  # NCCL has no sparse all-reduce; see mean_over_ranks


def mean_over_ranks(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Every rank's rows, end to end. Zeros for row 0 pad the shorter lists."""
    missing = max(gather(len(rows))) - len(rows)
    everyone = []
    for mine in (F.pad(rows, (0, missing)), F.pad(values / world_size(), (0, 0, 0, missing))):
        joined = mine.new_empty(world_size(), *mine.shape)
        dist.all_gather(list(joined), mine)
        everyone.append(joined.flatten(0, 1))
    return everyone[0], everyone[1]


def sum_repeats(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sum stands once, and zeros fill the rest. The order of the sums is fixed, so ranks stay alike."""
    rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(rows, rows)  # of a row's repeats, all but the last are then empty bags
    return rows, F.embedding_bag(order, values, starts, mode="sum")


def step_table(weight: Any, state: dict[str, Any], lr: float) -> None:
    if "sums" not in state:  # in float32, and by rows as the weight is under FSDP
        state["sums"] = torch.zeros_like(weight[:, :1], dtype=torch.float32)
    table, sums, rows = local(weight), local(state["sums"]), None
    if weight.grad.is_sparse:
        rows, grad = sparse_parts(weight.grad)
        rows, grad = sum_repeats(*(mean_over_ranks(rows, grad) if world_size() > 1 else (rows, grad)))
        weight.grad = torch.sparse_coo_tensor(rows[None], grad, weight.shape, check_invariants=False)  # for logging
    else:
        grad = local(weight.grad)
    squares = grad.float().square().mean(1, keepdim=True)
    usual = usual_square(squares, getattr(weight, "device_mesh", None))
    sums.mul_(MEMORY)
    if rows is None:
        sums.add_(squares / usual)
        table.addcmul_(grad, ((sums + DAMPING) * usual).rsqrt().to(grad.dtype), value=-lr)
    else:
        sums.index_add_(0, rows, squares / usual)
        table.index_add_(0, rows, grad * ((sums[rows] + DAMPING) * usual).rsqrt().to(grad.dtype), alpha=-lr)


def usual_square(squares: Tensor, mesh: Any) -> Tensor:
    """The geometric mean over the rows that have a gradient: about that of a row that was read once."""
    read = squares > 0
    totals = torch.stack((torch.where(read, squares, 1).log().sum(), read.float().sum()))
    if mesh is not None:
        totals = totals.to(mesh.device_type)
        dist.all_reduce(totals, group=mesh.get_group(mesh.ndim - 1))
    return (totals[0] / totals[1].clamp(min=1)).exp().to(squares.device)
