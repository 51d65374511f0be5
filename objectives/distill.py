"""Distillation: next-token prediction that also follows a teacher's probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.order import Batch, Dataset
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.means import Sums
from model import Model
from objectives.lm import LanguageModel
from utils import UserError


class Distill(LanguageModel):
    """On text or on conversations, with `kd_coef` of the loss given to the KL from the teacher."""

    reads = "either"
    section = "distill"
    sees_images = False

    def reads_conversations(self) -> bool:
        """It goes by the first row."""
        source = next(iter(self.sources.values()))
        fields = source.fields(source.train[0])
        return bool(fields) and source.how.text_field not in fields

    def load_data(self) -> Dataset:
        name = self.config.teacher
        if not name:
            raise UserError("objective=distill needs teacher=RUN_OR_HUB_ID")
        source = self.run.keep("teacher", name)
        arch, theirs = source.arch, model_tokenizer(source.name, source.folder, self.config.cache_dir)
        if not theirs.same_vocabulary(self.tokenizer) or arch.vocab_size < self.tokenizer.size or arch.reward_head:
            raise UserError(
                f"teacher={name} has another vocabulary than the student; "
                f"train from scratch with tokenizer={source.folder if source.config else name}"
            )
        if arch.positions == "learned" and arch.block_size < self.config.block_size:
            raise UserError(f"teacher={name} knows {arch.block_size} positions; lower block_size")
        return super().load_data()

    def attach(self, model: Model) -> None:
        self.teacher = load_model(self.run.kept["teacher"], self.device, self.dtype)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Sums]:
        with torch.no_grad():
            hidden = self.teacher.features(batch.inputs["ids"], batch.inputs.get("positions"))[0].flatten(0, 1)
        taught = hidden[batch.inputs.get("select", slice(None))]

        def head(student: Model, *rows: Tensor) -> Tensor:
            return student.in_chunks(self.chunk_loss, *rows, taught)

        loss, routings = model(**batch.inputs, head=head)
        return self.balanced(loss, routings, batch, {})

    def chunk_loss(self, hidden: Tensor, targets: Tensor, weights: Tensor, taught: Tensor) -> Tensor:
        """`taught` are the teacher's hidden states. Either vocabulary may be padded further than the other."""
        logits, share = self.model.logits(hidden).float(), self.config.kd_coef
        soft = self.teacher.logits(taught)[:, : logits.shape[1]].float().log_softmax(-1)
        kl = F.kl_div(logits.log_softmax(-1)[:, : soft.shape[1]], soft, reduction="none", log_target=True).sum(-1)
        return (((1 - share) * self.model.training_losses(logits, targets) + share * kl) * weights).sum()
