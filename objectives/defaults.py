"""Settings that follow the job, where a new run's are unset or `auto`: for trained models, and for conversations."""

from typing import Any

from data.order import Dataset
from settings import Launch, full_key
from trainer_config import Architecture
from utils import say

# Peak rates of AdamW for all weights of a trained model of this width. A wider model takes less, in proportion.
WIDTH = 576
RATES = {"pretrain": 2e-4, "distill": 1e-4, "sft": 5e-5, "reward": 5e-5, "dpo": 5e-6, "grpo": 5e-6}
ADAPTER_RATES = {"reward": 5e-4, "dpo": 2e-4, "grpo": 5e-5}  # others 1e-3; they fall with the root of the width
BATCH_TOKENS = 2048  # in a micro-batch of a trained model
USUAL_LENGTH, LONGEST_FROM_SCRATCH = 256, 1024


class JobDefaults:
    """Chooses them into the launch's config, which stores them for a resume."""

    def __init__(self, launch: Launch, chat: bool) -> None:
        self.launch, self.config, self.chat = launch, launch.config, chat
        self.chosen: dict = {}

    def choose(self, key: str, value: Any) -> None:
        if not self.launch.origin and self.launch.given.get(full_key(key), "auto") == "auto":
            setattr(self.config, key, value)
            self.chosen[key] = value

    def before_reading(self, of_objective: dict) -> None:
        """Conversations are read at the most that the model can take."""
        config, start = self.config, self.launch.start
        context = start.arch.block_size if start else LONGEST_FROM_SCRATCH
        if self.chat or start:
            self.choose("block_size", context if self.chat else min(context, USUAL_LENGTH))
        if not start:
            return
        self.choose("dropout", of_objective.get("training.dropout", start.arch.dropout))
        if "model.depth" in self.launch.given or "training.learning_rate" in of_objective:  # these bring their rates
            return
        rate = RATES.get(config.objective, RATES["sft"]) * WIDTH / start.arch.n_embd
        if config.lora_rank or config.freeze_decoder:  # new weights, and few
            rate = ADAPTER_RATES.get(config.objective, 1e-3) * (WIDTH / start.arch.n_embd) ** 0.5
        rate /= 5 if config.optimizer == "lion" else 1  # whose steps all have the full size
        self.choose("learning_rate", float(f"{rate:.2g}"))
        if config.optimizer == "muon":
            self.choose("muon_lr", float(f"{10 * config.learning_rate:.2g}"))

    def after_reading(self, data: Dataset, arch: Architecture) -> None:
        config, start = self.config, self.launch.start
        if self.chat and "block_size" in self.chosen:
            tables = [rows for rows in [*data.train.values(), *data.val.values()] if hasattr(rows, "longest")]
            needed = max((rows.longest() for rows in tables), default=0)
            needed += config.max_new_tokens * (config.objective == "grpo")
            self.choose("block_size", min(config.block_size, max(USUAL_LENGTH, -(-needed // 64) * 64)))
            arch.block_size = start.arch.block_size if start else config.block_size
        if start and config.objective != "grpo":  # whose batch is whole groups
            self.choose("batch_size", min(16, max(1, int(BATCH_TOKENS / data.tokens_per_row))))
        if arch.transformers and "dropout" not in self.chosen and not self.launch.origin:  # it replaces all its rates
            arch.transformers.pop("own_dropout", None)
        if self.chosen:
            say("chose " + ", ".join(f"{key}={value:g}" for key, value in self.chosen.items()) + " for this job")
