"""What is optimised. docs/hacking.md shows how to add an objective."""

import re

import torch

from engine.choices import Choices
from objectives.base import Objective
from objectives.lm import LanguageModel
from settings import Launch, Settings, changed
from trainer_config import TrainerConfig
from utils import UserError, say, warn

SECTIONS = ("dpo", "reward", "grpo", "distill")  # of the config, each read by one objective


OBJECTIVES = Choices(
    "objective",
    {
        "pretrain": LanguageModel,
        "sft": LanguageModel,
        "distill": "objectives.distill:Distill",
        "dpo": "objectives.preferences:Dpo",
        "reward": "objectives.preferences:Reward",
        "grpo": "objectives.grpo:Grpo",
    },
)


def check_config(config: TrainerConfig, objective: Objective) -> None:
    chat = objective.data_kind(config) == "conversations"
    if chat and not (config.train or config.sources):
        raise UserError(f"objective={config.objective} needs data.train=FILE; docs/post-training.md shows the rows")
    if config.vision_encoder and not (chat and objective.sees_images):
        raise UserError("a model with a vision_encoder needs objective=sft")
    if config.quantize and not config.lora_rank:
        raise UserError("quantised weights cannot be trained; add lora_rank=8")
    if config.lora_rank and config.freeze_decoder:
        raise UserError("freeze_decoder would freeze the adapter; drop one")
    if config.init_from == "scratch":
        for key in ("lora_rank", "continue_adapter", "freeze_decoder", "train_last_blocks"):
            if getattr(config, key):
                raise UserError(f"{key} needs a trained model; set init_from=RUN_OR_HUB_ID")
        if config.train_modules:
            warn("train_modules leaves all other weights random for good; init_from=RUN_OR_HUB_ID gives trained ones")


def idle_keys(config: TrainerConfig, objective: Objective) -> dict:
    """The patterns of the keys that it does not read, each with what would read them."""
    idle = {rf"{section}\..*": f"objective={section}" for section in SECTIONS if section != objective.section}
    kind = objective.data_kind(config)
    if kind == "conversations":
        idle["long_documents|mask_documents|separator|val_tokens|val_parts"] = "objective=pretrain or distill"
    if kind == "text":
        idle["chat_template|template_args.*|pack|show_example"] = "an objective that reads conversations"
    if kind == "text" or not objective.weighs_tokens:
        idle["mask_prompt|critical_.*"] = "objective=sft"
    if kind == "conversations" and not objective.weighs_tokens:
        idle["text_field"] = "objective=pretrain, distill or sft"
    return idle


def configure(config: TrainerConfig, recipe: Settings, arguments: Settings) -> None:
    """Give `config` its objective's defaults, and refuse what that cannot use."""
    objective = OBJECTIVES[config.objective]
    for key, value in objective.defaults.items():
        section, name = key.split(".")
        if name not in getattr(config, section).model_fields_set:
            setattr(config, name, value)
    check_config(config, objective)
    for pattern, need in idle_keys(config, objective).items():
        for key in changed(config):
            if re.fullmatch(rf"(\w+\.)?({pattern})", key):
                if key in arguments:
                    raise UserError(f"{key} does nothing without {need}; set that, or drop it")
                if key in recipe:
                    say(f"note: {key} does nothing without {need}")


def make_task(launch: Launch, device: torch.device, dtype: str) -> Objective:
    return OBJECTIVES[launch.config.objective](launch, device, dtype)
