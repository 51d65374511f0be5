"""Which kernels a run trains with."""

import torch

from layers.head import compile_head
from layers.trust import trusted
from model import Model
from trainer_config import TrainerConfig


def choose_kernels(model: Model, config: TrainerConfig, device: torch.device, dtype: str, fixed_shapes: bool) -> None:
    trusted.clear()  # an earlier run in this process must leave nothing behind
    compile_head(on=False)
    if config.training.table_learns_by_rows and model.embed_ngrams is not None:
        from engine.table import choose_gradient

        choose_gradient(model, config, device)
    if device.type != "cuda":
        return
    torch.set_float32_matmul_precision("high")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(fixed_shapes)  # the fastest on new GPUs, but it plans anew for each shape
    if model.arch.n_expert:
        from engine.kernel_checks import check_grouped

        check_grouped(model, device, dtype)
