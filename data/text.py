"""Pretraining data: streams of tokens, cut into rows."""

import numpy as np
import torch

from data.batch import Batch, Example, collate
from data.files import DataSource, digest
from data.order import Dataset, Rows
from data.tokenizer import Tokenizer
from data.tokens import Stream, open_stream
from trainer_config import TrainerConfig
from utils import UserError, seed_from

SCAN = 1 << 24  # tokens searched at a time


class Windows:
    """Consecutive windows. Each epoch of training cuts them at another offset; in validation they cover all."""

    def __init__(self, stream: Stream, block_size: int, training: bool) -> None:
        self.stream, self.block_size = stream, block_size
        self.count = max(1, len(stream) // block_size - 1) if training else -(-(len(stream) - 1) // block_size)
        self.offsets = len(stream) - self.count * block_size if training else 1

    def __len__(self) -> int:
        return self.count

    def get(self, index: int, seed: int) -> np.ndarray:
        return self.stream.read(seed % self.offsets + index * self.block_size, self.block_size + 1)


class Documents:
    """Rows that each lie within one document: its start (`truncate`), a `random` window, or all its `windows`."""

    def __init__(self, stream: Stream, block_size: int, end_id: int, policy: str) -> None:
        self.stream, self.block_size, self.policy = stream, block_size, policy
        found = [at + 1 + np.flatnonzero(stream.read(at, SCAN) == end_id) for at in range(0, len(stream), SCAN)]
        edges = np.unique(np.concatenate([[0], *found, [len(stream)]]))
        usable = np.diff(edges) > 1
        self.starts, self.lengths = edges[:-1][usable], np.diff(edges)[usable]
        counts = -(-(self.lengths - 1) // block_size) if policy == "windows" else np.ones_like(self.lengths)
        self.first_rows = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def get(self, index: int, seed: int) -> np.ndarray:
        document = np.searchsorted(self.first_rows, index, "right") - 1
        offset, length = (index - self.first_rows[document]) * self.block_size, self.lengths[document]
        if self.policy == "random":
            offset = seed_from(seed, index) % max(1, length - self.block_size)
        return self.stream.read(int(self.starts[document] + offset), int(min(self.block_size + 1, length - offset)))


def hold_out(stream: Stream, fraction: float, end_id: int) -> tuple[Stream, Stream]:
    """Split off the end, at a document's boundary if one is near."""
    cut = min(int(len(stream) * (1 - fraction)), len(stream) - 1)
    near = np.flatnonzero(stream.read(cut, max(1, min(SCAN, (len(stream) - cut) // 4))) == end_id)
    cut += int(near[0]) + 1 if len(near) else 0
    return stream.part(0, cut), stream.part(cut, len(stream))


def text_dataset(config: TrainerConfig, sources: dict[str, DataSource], tokenizer: Tokenizer) -> Dataset:
    cfg, data = config.training, config.data
    train: dict[str, Rows] = {}
    val: dict[str, Rows] = {}
    marks, val_marks = [], []
    for name, source in sources.items():
        stream = open_stream(source.train, source, tokenizer)
        if source.val:
            held = open_stream(source.val, source, tokenizer)
        else:
            stream, held = hold_out(stream, data.val_fraction, tokenizer.end_id)
        if len(stream) <= cfg.block_size:
            raise UserError(
                f"{source.train[0]} leaves {len(stream)} tokens to train on, too few for "
                f"block_size={cfg.block_size}; give more text, or lower block_size"
            )
        if len(held) < 2:
            raise UserError(
                f"{(source.val or source.train)[0]} leaves no tokens to validate on; give more, or raise val_fraction"
            )
        if data.long_documents == "keep":
            train[name], val[name] = Windows(stream, cfg.block_size, True), Windows(held, cfg.block_size, False)
        else:
            train[name] = Documents(stream, cfg.block_size, tokenizer.end_id, data.long_documents)
            val[name] = Documents(held, cfg.block_size, tokenizer.end_id, "windows")
        val_marks.append(held.fingerprint())
        marks.append((name, stream.fingerprint(), source.weight, source.share))
    lengths = [np.minimum(rows.lengths - 1, cfg.block_size) for rows in train.values() if isinstance(rows, Documents)]
    tokens_per_row = float(np.concatenate(lengths).mean()) if lengths else cfg.block_size
    return Dataset(train, val, sources, cfg.seed, tokens_per_row, digest(marks, data.long_documents), digest(val_marks))


def text_batch(rows: list[np.ndarray], tokenizer: Tokenizer, mask_documents: bool) -> Batch:
    tokens = np.concatenate(rows) if rows else np.zeros(1, int)
    if (highest := int(tokens.max())) >= tokenizer.size:
        raise UserError(
            f"the token files hold id {highest}, but the tokenizer has {tokenizer.size}; set data.tokenizer to theirs"
        )
    if len(set(map(len, rows))) == 1:
        table, count = tokens.reshape(len(rows), -1), len(tokens) - len(rows)
        ids, targets = (torch.from_numpy(part.astype(np.int64)) for part in (table[:, :-1], table[:, 1:]))
        batch = Batch({"ids": ids, "targets": targets}, count, count)
    else:
        batch = collate([Example(row, np.ones(len(row))) for row in rows])
    if mask_documents:
        ids = batch.inputs["ids"]
        index = torch.arange(ids.shape[1])
        starts = torch.where(ids.roll(1, 1) == tokenizer.end_id, index, 0)
        batch.inputs["positions"] = index - starts.cummax(1).values
    return batch
