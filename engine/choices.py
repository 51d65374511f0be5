"""The keys whose choices are not in trainer_config.py, but in the dicts that users add to."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainer_config import TrainingConfig

Objectives = Mapping[str, Any]  # objectives.OBJECTIVES, whose classes say what each needs of the config


def unknown_choices(cfg: TrainingConfig, objectives: Objectives) -> Iterator[str]:
    choices: dict[str, Collection[str]] = {"objective": objectives}
    if cfg.optimizer != "adamw":
        from engine.optimizers import OPTIMIZERS

        choices["optimizer"] = ["adamw", *OPTIMIZERS]
    if cfg.lr_schedule not in ("cosine", "cosine_with_min_lr"):
        from engine.schedules import SCHEDULES

        choices["lr_schedule"] = ["cosine", *SCHEDULES]
    for key, known in choices.items():
        if getattr(cfg, key) not in known:
            yield f"training.{key} is {getattr(cfg, key)!r}, but should be one of {', '.join(known)}"
