"""Pretraining data: from text or token files to the rows of a Dataset."""

import numpy as np

from data.files import digest
from data.order import Dataset, Rows
from data.sources import DataSource
from data.stream import SCAN, Documents, Stream, Windows
from data.tokenizer import Tokenizer
from data.tokens import open_stream
from trainer_config import TrainerConfig
from utils import UserError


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
        source.say_what_is_unread()
        stream = open_stream(source.train, source, tokenizer)
        held = None
        if source.val:
            held = open_stream(source.val, source, tokenizer)
        elif data.val_fraction:
            stream, held = hold_out(stream, data.val_fraction, tokenizer.end_id)
        if len(stream) <= cfg.block_size:
            raise UserError(
                f"{source.train[0]} leaves {len(stream)} tokens to train on, too few for "
                f"block_size={cfg.block_size}; give more text, or lower block_size"
            )
        if held is not None and len(held) < 2:
            raise UserError(
                f"{(source.val or source.train)[0]} leaves no tokens to validate on; give more, or raise val_fraction"
            )
        if data.long_documents == "keep":
            train[name] = Windows(stream, cfg.block_size, True)
        else:
            train[name] = Documents(stream, cfg.block_size, tokenizer.end_id, data.long_documents)
        if held is not None:
            joined = data.long_documents == "keep"
            val[name] = (
                Windows(held, cfg.block_size, False)
                if joined
                else Documents(held, cfg.block_size, tokenizer.end_id, "windows")
            )
            val_marks.append(held.fingerprint())
        marks.append((name, stream.fingerprint(), source.weight, source.share))
    lengths = [np.minimum(rows.lengths - 1, cfg.block_size) for rows in train.values() if isinstance(rows, Documents)]
    tokens_per_row = float(np.concatenate(lengths).mean()) if lengths else cfg.block_size
    fingerprint = digest(marks, data.long_documents)
    return Dataset(train, val, sources, cfg.seed, tokens_per_row, fingerprint, digest(val_marks), data.shuffle)
