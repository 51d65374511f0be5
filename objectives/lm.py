"""Next-token prediction: pretraining on text, SFT on conversations, and distillation on either."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batch import Batch, collate
from data.chat import holds_conversations
from data.examples import Converter, example_dataset
from data.images import load_pixels
from data.order import Dataset
from data.text import text_batch, text_dataset
from data.tokenizer import IMAGE
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.metrics import Sums
from model import Model
from objectives.base import Objective
from utils import UserError


class LanguageModel(Objective):
    def load_data(self) -> Dataset:
        self.chat = holds_conversations(self.config, self.sources)
        if not self.chat:
            return text_dataset(self.config, self.sources, self.tokenizer)
        converter = Converter(self.config, self.tokenizer, self.arch.patches)
        return example_dataset(self.config, self.sources, converter, converter.conversation)

    def collate(self, rows: list[Any]) -> Batch:
        if not self.chat:
            return text_batch(rows, self.tokenizer, self.config.data.mask_documents)
        examples = [example for (example,), _ in rows]
        batch = collate(examples, self.config.training.block_size * self.config.data.pack)
        if self.arch.vision:
            slots = (batch.inputs["ids"].flatten() == self.tokenizer.added[IMAGE]).nonzero()[:, 0]
            slots = slots[
                batch.extra["sequence"][slots].argsort(stable=True)
            ]  # in the examples' order, as the images are
            batch.inputs["images"] = (
                load_pixels([path for example in examples for path in example.images], self.arch),
                slots,
            )
        return batch

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        loss, routings = model(**batch.inputs)
        return self.balanced(loss, routings, batch, {})

    def score(self, rows: list[Any]) -> Sums:
        """Plain cross-entropy, for a student too, so that runs compare. Bits per byte compares across tokenizers."""
        batch = self.collate(rows)
        lengths = self.tokenizer.byte_lengths[batch.inputs["targets"].numpy()]
        n_bytes = float((lengths * np.asarray(batch.inputs.get("weights", 1))).sum())
        sums = LanguageModel.loss(self, self.model, batch.to(self.device))[1]
        return sums | {"bpb": (sums["loss"][0] / math.log(2), n_bytes)}


class Distill(LanguageModel):
    def load_data(self) -> Dataset:
        name = self.config.distill.teacher or ""
        self.source = self.run.keep("teacher", name)
        theirs = model_tokenizer(self.source.name, self.source.folder, self.config.outputs.cache_dir)
        if (
            not theirs.same_vocabulary(self.tokenizer)
            or self.source.arch.vocab_size < self.arch.vocab_size
            or self.source.arch.reward_head
        ):
            raise UserError(
                f"teacher={name} has another vocabulary than the student; "
                f"train from scratch with tokenizer={self.source.folder if self.source.config else name}"
            )
        if self.source.arch.positions == "learned" and self.source.arch.block_size < self.config.training.block_size:
            raise UserError(f"teacher={name} knows {self.source.arch.block_size} positions; lower block_size")
        return super().load_data()

    def attach(self, model: Model) -> None:
        super().attach(model)
        self.teacher = load_model(self.source, self.device, self.dtype)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        with torch.no_grad():
            hidden = self.teacher.features(batch.inputs["ids"], batch.inputs.get("positions"))[0].flatten(0, 1)
        teacher = (hidden[batch.inputs.get("select", slice(None))], self.teacher.head_weight[: self.arch.vocab_size])
        loss, routings = model(**batch.inputs, teacher=teacher, kd_coef=self.config.distill.kd_coef)
        return self.balanced(loss, routings, batch, {})
