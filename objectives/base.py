"""What the loop asks of every objective, and the part of the answer that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.batch import Batch
from data.files import data_sources
from data.order import Dataset, Rows, my_share
from data.vocabulary import run_tokenizer
from engine.build import unsharded
from engine.checkpoint import State
from engine.hardware import eagerly
from engine.metrics import Means, Sums
from engine.parallel import reshard
from engine.run import Run
from layers.experts import balance
from model import Model
from objectives.judge import Judge, stream_text
from storage.atomic import write_atomically
from utils import autocast, rank, say


class Objective(ABC):
    """An objective supplies `load_data`, `collate` and `loss`. The loop does the rest, and never asks which it has."""

    def __init__(self, run: Run, device: torch.device, dtype: str) -> None:
        self.run, self.config, self.device, self.dtype = run, run.config, device, dtype
        self.sources = data_sources(run.config)
        self.tokenizer = run_tokenizer(run.config, self.sources, run.origin, run.resumed)
        self.arch = run.architecture(self.tokenizer.size)
        self.judge = Judge(
            run.config.evaluation, self.tokenizer, run.config.training.block_size, run.config.data.encoding
        )
        self.data = self.load_data()
        self.prefetcher = ThreadPoolExecutor(1) if device.type != "cpu" else None  # a CPU has no idle time to use
        self.ahead: dict[int, Future[list[Batch]]] = {}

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
            following = state.rows + self.config.training.rows_per_step
            self.ahead = {following: self.prefetcher.submit(self.batches_from, following)}
        return batches

    def batches_from(self, first: int) -> list[Batch]:
        cfg = self.config.training
        parts = my_share(range(first, first + cfg.rows_per_step), cfg.batch_size)
        return [self.collate([self.data.row(number) for number in part]) for part in parts]

    def balanced(self, loss: Tensor, routings: list[Tensor], batch: Batch, sums: Sums) -> tuple[Tensor, Sums]:
        """What `loss` returns: the loss is logged as it is, and the experts' balancing loss is added for training."""
        sums = {"loss": (loss.detach(), batch.count)} | sums
        if not routings:
            return loss, sums
        rows, width = batch.inputs["ids"].shape
        sequence = batch.extra.get("sequence", torch.arange(rows, device=loss.device).repeat_interleave(width))
        shares = batch.extra.get("shares", loss.new_full((rows,), width))
        unevenness, load = balance(routings, self.arch.experts_per_token, sequence, len(shares))
        aux = (unevenness * shares).sum()
        sums["aux_loss"] = (aux.detach(), batch.count)
        sums |= {f"expert_load/{index}": (tokens, load.sum()) for index, tokens in enumerate(load.sum(0))}
        return loss + self.arch.aux_loss_coef * aux, sums

    def eval_count(self, rows: Rows) -> int:
        return min(len(rows), self.config.training.eval_iters * self.config.training.batch_size or len(rows))

    @property
    def val_data(self) -> str:
        """Equal whenever evaluation sees the same rows."""
        return f"{self.data.val_fingerprint} {[self.eval_count(rows) for rows in self.data.val.values()]}"

    def eval_rows(self, rows: Rows) -> Iterator[list[Any]]:
        """This rank's batches of the validation rows: all of them, or `eval_iters` batches spread evenly."""
        count = self.eval_count(rows)
        for part in my_share(range(count), self.config.training.batch_size):
            yield [rows.get(index * len(rows) // count, 0) for index in part]

    def score(self, rows: list[Any]) -> Sums:
        """The validation sums of some rows."""
        return self.loss(self.model, self.collate(rows).to(self.device))[1]

    @torch.no_grad()
    def evaluate(self, step: int) -> dict[str, float]:
        """It changes no training state and draws no random numbers."""
        self.model.eval()
        means = Means()
        with autocast(self.device, self.dtype), eagerly():
            for name, rows in self.data.val.items():
                for part in self.eval_rows(rows):
                    sums = self.score(part)
                    means.add(sums, "val/")
                    means.add({f"{key}/{name}": pair for key, pair in sums.items() if name and "/" not in key}, "val/")
            reshard(self.model)
            results = means.read()
            if self.judge.has_work:
                model = unsharded(self.model, self.run, self.device, self.dtype)
                results |= self.judge.score_tasks(model)
                self.write_rows("generations", step, self.judge.complete_prompts(model) if rank() == 0 else [])
        self.model.train()
        return results

    def write_rows(self, folder: str, step: int, rows: list[dict[str, Any]]) -> None:
        if rows and rank() == 0 and self.run.writes:
            (self.run.folder / folder).mkdir(exist_ok=True)
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            write_atomically(self.run.folder / folder / f"step-{step:08d}.jsonl", lines)

    def show_sample(self) -> None:
        """Continue the start of the validation data, or answer its first prompt."""
        length = self.config.training.sample_tokens
        if rank() or not length or self.arch.reward_head or self.arch.vision or self.config.parallel.sharded:
            return
        row = next(iter(self.data.val.values())).get(0, 0)
        prompt = row[:8] if isinstance(row, np.ndarray) else row[0][0].ids[: int(row[0][0].weights.argmax()) or None]
        with autocast(self.device, self.dtype), eagerly():
            text = "".join(
                stream_text(
                    self.model.eval(),
                    self.tokenizer,
                    prompt.tolist(),
                    length,
                    self.config.training.seed,
                    temperature=0.8,
                )
            )
        say(f"---- sample\n{self.tokenizer.decode(prompt.tolist())}{text}\n----")
