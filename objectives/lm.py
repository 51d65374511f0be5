"""Next-token prediction: pretraining on text, and SFT on conversations."""

import torch
from torch import Tensor, nn

from data.batch import collate
from data.order import Batch, Dataset
from data.text import files_dataset
from data.tokenizer import IMAGE
from engine.means import Sums
from layers.vision import patch_count
from objectives.base import Objective
from train import Task


def document_positions(ids: Tensor, end_id: int) -> Tensor:
    """They start again after each end token."""
    index = torch.arange(ids.shape[1])
    return index - torch.where(ids.roll(1, 1) == end_id, index, 0).cummax(1).values


class LanguageModel(Objective):
    """Cross-entropy on every token of a text, or on the assistant's tokens of a conversation."""

    sees_images = True

    def load_data(self) -> Dataset:
        if not self.chat:
            return files_dataset(self.config, self.sources, self.tokenizer)
        from data.examples import Converter, example_dataset

        converter = Converter(self.config, self.tokenizer, patch_count(self.arch))
        cache_as = "" if self.arch.vision else "conversations"  # images are checked at every launch
        return example_dataset(self.config, self.sources, converter, converter.conversation, cache_as)

    def collate(self, rows: list) -> Batch:
        if not self.chat:
            batch = super().collate(rows)
            if self.config.mask_documents:
                batch.inputs["positions"] = document_positions(batch.inputs["ids"], self.tokenizer.end_id)
            return batch
        examples = [example for (example,), _ in rows]
        batch = collate(examples, self.pack_to)
        if self.arch.vision:
            from data.images import batch_images

            batch.inputs["images"] = batch_images(examples, batch, self.tokenizer.added[IMAGE], self.arch)
        return batch

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        if not self.arch.n_expert:
            return super().loss(model, batch)
        loss, routings = model(**batch.inputs)
        return self.balanced(loss, routings, batch, {})

    score = Task.score  # plain cross-entropy, for a student too, so that runs compare
