"""What is optimised. docs/design.md shows how to add an objective."""

import torch

from engine.run import Run
from objectives.base import Objective
from objectives.grpo import Grpo
from objectives.lm import Distill, LanguageModel
from objectives.preference import Dpo, Reward

OBJECTIVES: dict[str, type[Objective]] = {
    "pretrain": LanguageModel,
    "sft": LanguageModel,
    "distill": Distill,
    "dpo": Dpo,
    "reward": Reward,
    "grpo": Grpo,
}


def build_objective(run: Run, device: torch.device, dtype: str) -> Objective:
    return OBJECTIVES[run.config.training.objective](run, device, dtype)
