"""What an objective needs of the config and the data, which is asked before it is built."""

from typing import Any, ClassVar, Literal

from data.order import Dataset
from data.sources import DataSource, idle_reading_keys
from trainer_config import TrainerConfig
from utils import UserError, say

SECTIONS = ("dpo", "reward", "grpo", "distill")  # of the config, each read by one objective


class Needs:
    """The class attributes of an Objective. A subclass sets those in which it differs."""

    reads: ClassVar[Literal["text", "conversations", "either"]] = "conversations"
    section: ClassVar[str | None] = None  # the one of SECTIONS that it reads
    defaults: ClassVar[dict[str, Any]] = {}  # by "section.key", in place of trainer_config.py's
    weighs_tokens: ClassVar[bool] = True  # whether mask_prompt and critical_tokens reach its loss
    sees_images: ClassVar[bool] = False
    reward_head: ClassVar[bool] = False  # whether its model ends in one score, in place of logits

    @classmethod
    def data_kind(cls, config: TrainerConfig) -> str:
        """One class serves as both `pretrain` and `sft`, and only the name tells which data it gets."""
        return "text" if config.training.objective == "pretrain" else cls.reads

    @classmethod
    def reads_conversations(cls, config: TrainerConfig, sources: dict[str, DataSource]) -> bool:
        return cls.data_kind(config) == "conversations"

    @classmethod
    def fixed_shapes(cls, config: TrainerConfig) -> bool:
        """Whether every micro-batch has one shape, which is when compiling pays."""
        return cls.data_kind(config) == "text" and not config.adapter.quantize

    @classmethod
    def check_config(cls, config: TrainerConfig) -> None:
        """Raise a UserError for a config that this objective cannot run."""
        name, kind = config.training.objective, cls.data_kind(config)
        if kind == "conversations" and not (config.data.train or config.data.sources):
            raise UserError(f"objective={name} needs data.train=FILE; docs/post-training.md shows the rows")
        if config.model.vision_encoder and not (cls.sees_images and kind == "conversations"):
            raise UserError("a model with a vision_encoder needs objective=sft")

    @classmethod
    def check_data(cls, config: TrainerConfig, sources: dict[str, DataSource], data: Dataset, resumed: bool) -> None:
        """What can be told of the config only once the files are known."""
        cfg = config.training
        if not data.val and cfg.decay_lr and cfg.lr_schedule == "reduce_lr_on_plateau":
            raise UserError(
                "reduce_lr_on_plateau follows the validation loss; set val_fraction above 0, or name data.val"
            )
        if not data.val and cfg.eval_only and not (cfg.eval_train or config.evaluation.tasks):
            raise UserError("the run has no validation data to be scored on; name some")
        if not resumed:
            for key, need in idle_reading_keys(config.data, sources):
                say(f"note: {key} does nothing without {need}")

    @classmethod
    def idle_keys(cls, config: TrainerConfig) -> dict[str, str]:
        """The patterns of the keys that it does not read, each with what would read them."""
        idle = {rf"{section}\..*": f"objective={section}" for section in SECTIONS if section != cls.section}
        kind = cls.data_kind(config)
        if kind == "conversations":
            idle["long_documents|mask_documents|text_field"] = "objective=pretrain or distill"
        if kind == "text":
            idle["chat_template|template_args.*|pack|show_example"] = "an objective that reads conversations"
        if kind == "text" or not cls.weighs_tokens:
            idle["mask_prompt|critical_.*"] = "objective=sft"
        return idle
