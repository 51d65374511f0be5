"""What is optimised. docs/hacking.md shows how to add an objective."""

import re
from typing import Any

import torch

from engine.choices import Choices
from objectives.base import Objective
from objectives.lm import LanguageModel
from settings import Launch, Settings, changed
from trainer_config import TrainerConfig
from utils import UserError, require, say

__all__ = ["OBJECTIVES", "Objective"]


class ImportedOnUse(Choices):
    """A dict of classes, in which "module:Class" may stand for one, so that a run imports only its own."""

    def __getitem__(self, name: str) -> Any:
        kind = super().__getitem__(name)
        return require(kind) if isinstance(kind, str) else kind


OBJECTIVES = ImportedOnUse(
    "objective",
    {
        "pretrain": LanguageModel,
        "sft": LanguageModel,
        "distill": "objectives.distill:Distill",
        "dpo": "objectives.dpo:Dpo",
        "reward": "objectives.reward_model:Reward",
        "grpo": "objectives.grpo:Grpo",
    },
)


def configure(config: TrainerConfig, recipe: Settings, arguments: Settings) -> None:
    """Give `config` its objective's defaults, and refuse what that cannot use."""
    objective = OBJECTIVES[config.objective]
    for key, value in objective.defaults.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            setattr(config, name, value)
    objective.check_config(config)
    for key in filter(changed(config).__contains__, recipe | arguments):
        for pattern, need in objective.idle_keys(config).items():
            if re.fullmatch(rf"(\w+\.)?({pattern})", key):
                if key in arguments:
                    raise UserError(f"{key} does nothing without {need}; set that, or drop it")
                say(f"note: {key} does nothing without {need}")


def make_task(launch: Launch, device: torch.device, dtype: str) -> Objective:
    return OBJECTIVES[launch.config.objective](launch, device, dtype)
