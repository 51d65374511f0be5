"""Judging a model beyond its loss: how likely it finds given text, and what it writes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data.batch import Example, collate, per_example
from data.order import Batch, my_share
from data.tasks import read_prompts, read_questions
from data.tokenizer import Tokenizer
from metrics import means
from model import Model, cross_entropy
from options import SamplingOptions
from sample import stream_text
from trainer_config import EvaluationConfig

QUESTIONS_PER_BATCH = 8


def logprobs(model: nn.Module, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, list[Tensor]]:
    """The log-probability of each of the batch's targets, and the routings."""

    def head(model: Model, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return -cross_entropy(model.logits(hidden).float() / temperature, targets)

        # A token's weight is known only in the backward pass, so of several chunks each is computed again there.
        chunks = model.chunks(hidden, targets)
        again = len(chunks) > 1 and torch.is_grad_enabled()
        run = partial(checkpoint, of_chunk, use_reentrant=False) if again else of_chunk
        return torch.cat([run(*chunk) for chunk in chunks])

    return model(**batch.inputs, head=head)


def last_token(example: Example) -> Example:
    """For a reward model. Collating takes the last id as a target only; here it is the input whose position is read."""
    return Example(np.append(example.ids, 0), np.append(0 * example.weights, 1))


def is_right(scores: Tensor, answer: int) -> bool:
    """A tie is wrong."""
    return int((scores >= scores[answer]).sum()) == 1


class Judge:
    """Holds the tasks and prompts. It reads them at start-up, so that a bad row stops nothing but the launch."""

    def __init__(self, cfg: EvaluationConfig, tokenizer: Tokenizer, context: int, encoding: str) -> None:
        self.tokenizer = tokenizer
        self.how = SamplingOptions(
            max_new_tokens=cfg.generation_tokens,
            temperature=cfg.generation_temperature,
            top_k=cfg.generation_top_k,
            top_p=cfg.generation_top_p,
        )
        self.questions = read_questions(cfg, tokenizer, context, encoding)
        self.prompts = read_prompts(cfg.prompts, tokenizer, encoding)

    def score_tasks(self, model: Model) -> dict[str, float]:
        """Accuracy per group, over all ranks, and the mean of several groups."""
        many, device = [], model.head_weight.device
        for part in filter(None, my_share(range(len(self.questions)), QUESTIONS_PER_BATCH)):
            questions = [self.questions[index] for index in part]
            sizes = [len(question.options) for question in questions]
            batch = collate([option for question in questions for option in question.options]).to(device)
            totals = per_example(logprobs(model, batch)[0], batch).cpu().split(sizes)
            lengths = batch.extra["shares"].cpu().split(sizes)
            for question, total, length in zip(questions, totals, lengths, strict=True):
                prefix = f"task/{question.group}/"
                many.append({f"{prefix}accuracy": (is_right(total, question.answer), 1)})
                if question.per_token:
                    many.append({f"{prefix}accuracy_per_token": (is_right(total / length, question.answer), 1)})
        scores = means(many)
        groups = [value for name, value in scores.items() if name.endswith("/accuracy")]
        return scores | ({"task/mean_accuracy": sum(groups) / len(groups)} if len(groups) > 1 else {})

    def complete_prompts(self, model: Model) -> list[dict]:
        """With fixed seeds, so that what changes from one evaluation to the next is the model."""
        rows: list[dict] = []
        for text, ids in self.prompts:
            self.how.seed = len(rows)
            rows.append({"content": text, "completion": "".join(stream_text(model, self.tokenizer, ids, self.how))})
        return rows
