"""The model that DPO and GRPO hold their policy to: the policy as it was before the first step."""

import torch

from engine.build import blank_model, frozen_model, keep_logits_exact
from engine.sharding import is_sharded
from engine.trained import TrainedModel
from model import Model
from resume import is_adapter
from trainer_config import TrainerConfig


def reference_model(
    policy: Model, base: TrainedModel, config: TrainerConfig, device: torch.device, dtype: str
) -> Model:
    """Under a new LoRA adapter the starting weights are still there, and are shared."""
    arch = policy.arch.model_copy(update={"dropout": 0.0})
    trained = [name for name, weight in policy.named_parameters() if weight.requires_grad]
    only_adapter = bool(trained) and all(map(is_adapter, trained))  # a model loaded to be judged trains nothing
    is_new = not (config.adapter.pissa or config.adapter.continue_adapter)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.training.seed % 2**64)  # so new weights start as the policy's did
        if not only_adapter or not is_new or is_sharded(config):
            return frozen_model(arch, base.weights, device, dtype)
        reference = blank_model(arch).eval()
    for buffer_name, buffer in reference.named_buffers():
        buffer.data = (base.weights[buffer_name]() if buffer_name in base.weights else buffer.data).to(device)
    for name, _ in list(reference.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        theirs = policy.get_submodule(owner)
        if hasattr(theirs, "base_layer"):  # adapted
            reference.set_submodule(owner, theirs.get_submodule("base_layer"))
        elif isinstance(theirs, torch.nn.Linear):  # it may be quantised
            reference.set_submodule(owner, theirs)
        else:
            setattr(reference.get_submodule(owner), leaf, getattr(theirs, leaf))
    keep_logits_exact(reference)
    return reference
