"""What the loop asks of every objective, with the answers that most of them share."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from data.batch import bucketed
from data.order import Batch, Dataset, my_share
from data.sources import DataSource, data_sources
from data.vocabulary import run_tokenizer
from engine.build import unsharded
from engine.checkpoint import State
from engine.compiling import eagerly
from engine.hardware import autocast
from engine.means import Sums
from engine.run import Run
from engine.sharding import reshard
from model import Model
from objectives.needs import Needs
from objectives.validation import score_training_rows, validate, validation_fingerprint
from utils import rank


class Objective(Needs, ABC):
    """An objective supplies `load_data`, `collate` and `loss`. The loop does the rest, and never asks which it has."""

    def __init__(self, run: Run, device: torch.device, dtype: str) -> None:
        self.run, self.config, self.device, self.dtype = run, run.config, device, dtype
        self.rows_per_step = run.config.training.rows_per_step
        self.pack_to = run.config.training.block_size if run.config.data.pack else 0  # see data.batch.collate
        self.sources: dict[str, DataSource] = data_sources(run.config)
        self.chat = self.reads_conversations(run.config, self.sources)
        self.tokenizer = run_tokenizer(run.config, self.sources, run.origin, bool(run.continues), self.chat)
        self.uses_buckets = run.config.training.compile is True and not self.fixed_shapes(run.config)
        self.joins_documents = self.uses_buckets or run.config.data.mask_documents
        self.arch = run.architecture(self.tokenizer.size, self.reward_head)
        if self.chat and run.start and not run.continues and not run.config.adapter.trains_whole_decoder:
            from hf.new_tokens import tokens_to_train

            self.arch.new_tokens = tokens_to_train(run.start, self.tokenizer, run.config)
        self.judge = None
        if run.config.evaluation.tasks or run.config.evaluation.prompts:
            from objectives.judge import Judge

            context = run.config.training.block_size
            self.judge = Judge(run.config.evaluation, self.tokenizer, context, run.config.data.encoding)
        self.data = self.load_data()
        self.check_data(run.config, self.sources, self.data, bool(run.continues))
        self.seen: list[dict[str, Any]] = []  # what `score` has noted of this evaluation's validation rows
        self.prefetcher = ThreadPoolExecutor(1) if device.type != "cpu" else None  # a CPU has no idle time to use
        self.ahead: dict[int, Future[list[Batch]]] = {}  # by its first row, the step that is being prepared

    @abstractmethod
    def load_data(self) -> Dataset: ...

    @abstractmethod
    def collate(self, rows: list[Any]) -> Batch:
        """A micro-batch of these rows, of which there may be none."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        """The loss summed over `batch.count`, from one call of the model, and other sums to log."""

    def attach(self, model: Model) -> None:
        """Called once the model is built. The place to load a reference or a teacher."""
        self.model = model

    def next_step(self, state: State) -> list[Batch]:
        """This rank's micro-batches of the next update. What a resume needs goes into `state.objective`."""
        batches = self.ahead.pop(state.rows).result() if state.rows in self.ahead else self.batches_from(state.rows)
        if self.prefetcher:
            following = state.rows + self.rows_per_step
            self.ahead = {following: self.prefetcher.submit(self.batches_from, following)}
        return batches

    def batches_from(self, first: int) -> list[Batch]:
        parts = my_share(range(first, first + self.rows_per_step), self.config.training.batch_size)
        return self.shaped([self.collate([self.data.row(number) for number in part]) for part in parts])

    def shaped(self, batches: list[Batch]) -> list[Batch]:
        """A compiled run wants few shapes."""
        return list(map(bucketed, batches)) if self.uses_buckets else batches

    def balanced(self, loss: Tensor, routings: list[Tensor], batch: Batch, sums: Sums) -> tuple[Tensor, Sums]:
        """What `loss` returns: the loss is logged as it is, and the experts' auxiliary loss is added for training."""
        sums = {"loss": (loss.detach(), batch.count)} | sums
        if not routings:
            return loss, sums
        from objectives.balance import auxiliary_loss

        auxiliary, more_sums = auxiliary_loss(routings, batch, self.arch.experts_per_token)
        return loss + self.arch.aux_loss_coef * auxiliary, sums | more_sums

    @property
    def val_data(self) -> str:
        """Equal whenever evaluation sees the same rows."""
        return validation_fingerprint(self.data, self.config.training)

    def score(self, rows: list[Any]) -> Sums:
        """The validation sums of some rows."""
        return self.loss(self.model, self.collate(rows).to(self.device))[1]

    @torch.no_grad()
    def evaluate(self, step: int) -> dict[str, float]:
        """It changes no training state and draws no random numbers."""
        self.model.eval()
        with autocast(self.device, self.dtype), eagerly():
            cfg = self.config.training
            on_training_rows = score_training_rows(self.score, self.data, cfg) if cfg.eval_train else {}
            self.seen = []
            results = validate(self.score, self.data, cfg) | on_training_rows
            reshard(self.model)
            if self.judge:
                model = unsharded(self.model, self.config, self.device, self.dtype)
                results |= self.judge.score_tasks(model)
                self.run.write_rows("generations", step, self.judge.complete_prompts(model) if rank() == 0 else [])
        self.model.train()
        return results
