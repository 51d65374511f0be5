"""What every objective shares: a model that may be pretrained, adapted or sharded; data; and how it is evaluated."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from checkpoint import State
from data.batch import bucketed
from data.order import Batch, Dataset
from data.sources import DataSource, data_sources
from data.tokenizer import read_tokenizer
from data.vocabulary import run_tokenizer
from engine.build import blank_model, build_model, frozen_weights, multiplied_params, unsharded
from engine.means import Sums
from engine.pinning import KeptModels
from engine.sharding import is_sharded, reshard
from engine.trained import trains_whole_decoder
from metrics import means
from model import Model
from objectives.checks import check_adapter, new_architecture
from sample import stream_text
from settings import Launch
from train import Task, architecture
from trainer_config import TrainerConfig
from utils import UserError, optional, rank, say, write_atomically

SECTIONS = ("dpo", "reward", "grpo", "distill")  # of the config, each read by one objective


class Objective(Task, ABC):
    """An objective supplies `load_data`, `collate` and `loss`. The loop does the rest, and never asks which it has."""

    reads: ClassVar[Literal["text", "conversations", "either"]] = "conversations"
    section: ClassVar[str | None] = None  # the one of SECTIONS that it reads
    defaults: ClassVar[dict] = {}  # by "section.key", in place of trainer_config.py's
    weighs_tokens: ClassVar[bool] = True  # whether mask_prompt and critical_tokens reach its loss
    sees_images: ClassVar[bool] = False
    reward_head: ClassVar[bool] = False  # whether its model ends in one score, in place of logits

    def __init__(self, launch: Launch, device: torch.device, dtype: str) -> None:
        config, origin = launch.config, launch.origin
        self.launch, self.config, self.device, self.dtype = launch, config, device, dtype
        self.run = KeptModels(launch)
        self.pack_to = config.block_size if config.pack else 0  # see data.batch.collate
        self.fixed_shapes = self.data_kind(config) == "text" and not config.quantize
        self.sources = data_sources(config, is_new=not origin)
        self.chat = self.reads_conversations(config, self.sources)
        start = launch.start
        self.tokenizer = read_tokenizer(origin) if origin else run_tokenizer(config, self.sources, start, self.chat)
        new = {} if origin else new_architecture(config, start, self.tokenizer.size)
        self.arch = architecture(launch, **new, reward_head=self.reward_head)
        if self.arch.transformers:
            say(f"running on transformers' modules, as model.py lacks {self.arch.transformers['lack']}")
        elif start:
            say("running on model.py")
        if self.chat and start and not trains_whole_decoder(config.adapter):
            from hf.new_tokens import tokens_to_train

            self.arch.new_tokens = tokens_to_train(start, self.tokenizer, config)
        self.judge = None
        if config.tasks or config.prompts:
            from objectives.judge import Judge

            self.judge = Judge(config.evaluation, self.tokenizer, config.block_size, config.encoding)
        self.data = self.load_data()
        self.seen: list[dict] = []  # what `score` has noted of this evaluation's validation rows

    @classmethod
    def data_kind(cls, config: TrainerConfig) -> str:
        """One class serves as both `pretrain` and `sft`, and only the name tells which data it gets."""
        return "text" if config.objective == "pretrain" else cls.reads

    @classmethod
    def reads_conversations(cls, config: TrainerConfig, sources: dict[str, DataSource]) -> bool:
        return cls.data_kind(config) == "conversations"

    @classmethod
    def check_config(cls, config: TrainerConfig) -> None:
        """Raise a UserError for a config that this objective cannot run."""
        kind = cls.data_kind(config)
        if kind == "conversations" and not (config.train or config.sources):
            raise UserError(f"objective={config.objective} needs data.train=FILE; docs/post-training.md shows the rows")
        if config.vision_encoder and not (cls.sees_images and kind == "conversations"):
            raise UserError("a model with a vision_encoder needs objective=sft")
        check_adapter(config)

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

    @abstractmethod
    def load_data(self) -> Dataset: ...

    @abstractmethod
    def collate(self, rows: list) -> Batch:
        """A micro-batch of these rows, of which there may be none."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        """The loss summed over `batch.count`, from one call of the model, and other sums to log."""

    def make_model(self, checkpoint: Any) -> None:
        model = build_model(self.arch, self.config, self.run.start, checkpoint, self.device, self.dtype)
        self.multiplied_params = multiplied_params(blank_model(self.arch) if self.config.lora_rank else model)
        self.frozen = frozen_weights(model, self.run.start)
        if self.frozen:
            self.run.keep("base")
        self.attach(model)

    def attach(self, model: Model) -> None:
        """Called once the model is built. The place to load a reference or a teacher."""
        self.model = model

    def begin(self) -> None:
        self.run.write()

    def next_step(self, state: State) -> list[Batch]:
        """This rank's micro-batches of the next update. What a resume needs goes into `state.objective`."""
        return self.shaped(super().next_step(state))

    def shaped(self, batches: list[Batch]) -> list[Batch]:
        """A compiled run wants few shapes."""
        return list(map(bucketed, batches)) if self.config.compile is True and not self.fixed_shapes else batches

    def balanced(self, loss: Tensor, routings: list[Tensor], batch: Batch, sums: Sums) -> tuple[Tensor, Sums]:
        """What `loss` returns: the loss is logged as it is, and the experts' auxiliary loss is added for training."""
        sums = {"loss": (loss.detach(), batch.count)} | sums
        if not routings:
            return loss, sums
        from objectives.balance import auxiliary_loss

        auxiliary, more_sums = auxiliary_loss(routings, batch, self.arch.experts_per_token)
        return loss + self.arch.aux_loss_coef * auxiliary, sums | more_sums

    def score(self, rows: list) -> Sums:
        """The validation sums of some rows."""
        return self.loss(self.model, self.collate(rows).to(self.device))[1]

    def mean_scores(self, split: dict, most: float, prefix: str) -> dict[str, float]:
        """A named source also gets means of its own."""
        many = []
        for name, rows in split.items():
            for sums in self.scores(rows, int(min(most, self.row_count(rows)))):
                many += [sums, {f"{key}/{name}": sums[key] for key in sums if name and "/" not in key}]
        return means(many, prefix)

    def evaluate(self, step: int) -> dict[str, float]:
        with self.evaluating():
            as_many = max(map(len, self.data.val.values()), default=float("inf"))  # so that it takes no longer
            results = self.mean_scores(self.data.train, as_many, "eval_train/") if self.config.eval_train else {}
            self.seen = []
            results = self.mean_scores(self.data.val, as_many, "val/") | results
            reshard(self.model)
            if self.judge:
                model = unsharded(self.model, self.config, self.device, self.dtype)
                results |= self.judge.score_tasks(model)
                self.write_rows("generations", step, self.judge.complete_prompts(model) if rank() == 0 else [])
        return results

    def write_rows(self, subfolder: str, step: int, rows: list[dict]) -> None:
        """What an evaluation produced, as JSON Lines."""
        if rows and rank() == 0 and not self.config.eval_only:
            with optional(f"saving the {subfolder} of step {step}"):
                (self.launch.folder / subfolder).mkdir(exist_ok=True)
                lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                write_atomically(self.launch.folder / subfolder / f"step-{step:08d}.jsonl", lines)

    def sample(self) -> str:
        """Continue the start of the validation data, or answer its first prompt."""
        if self.reward_head or self.arch.vision or is_sharded(self.config):
            return ""
        row = next(iter((self.data.val or self.data.train).values())).get(0, 0)
        prompt = (row[0][0].ids[: int(row[0][0].weights.argmax()) or None] if self.chat else row[:8]).tolist()
        pieces = stream_text(
            self.model, self.tokenizer, prompt, self.config.sample_tokens, self.config.seed, temperature=0.8
        )
        return self.tokenizer.decode(prompt) + "".join(pieces)
