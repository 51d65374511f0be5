"""From text to rows of tokens. A small text of characters or bytes is simply held in memory.

All else streams through token files: data/text.py leads to other tokenizers and formats, folders, URLs and mixtures.
"""

import hashlib
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data.chars import END, Chars
from data.order import Batch, Dataset
from trainer_config import TrainerConfig
from utils import UserError, digest, read_json, require

SMALL = 2**24  # bytes
# What needs a closer look: another encoding, documents, or the start of another kind of file, such as JSON or a table.
NOT_PLAIN = re.compile(r'[\0\ufffd]|<\|endoftext\|>|\A(\W*(\{|PDF-|version https:)|.*\btext"?[,;\t|\n]|\Z)')


class Corpus(NamedTuple):
    """The tokens of one source."""

    name: Any  # for messages
    ids: Any  # they have a length, and a slice of them is an array
    origins: list[str]  # hashes of all that they were made from
    val: Any = None  # another Corpus, if validation has its own
    weight: float = 1.0
    share: float | None = None

    def fingerprint(self) -> str:
        starts = [len(self.ids) * index // 64 for index in range(64)]
        return digest(len(self.ids), [self.ids[start : start + 256].tolist() for start in starts], self.origins)


def default_text() -> str:
    """Real text that every Python has: its language reference."""
    paragraphs = [part for topic in require("pydoc_data.topics:topics").values() for part in topic.split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs))  # a repeated paragraph would leak into the validation split


def load_text(config: TrainerConfig, run: Path | None) -> tuple[Any, Dataset]:
    """The tokenizer, which is that of `run` if there is one, and the rows."""
    name, *others = config.train or [""]
    keys = config.data.model_dump(exclude_defaults=True).keys() - {"train", "val_fraction", "tokenizer"}
    spec = read_json(run / "vocabulary.json") if run else {"kind": config.tokenizer}
    is_small = not name or (name.endswith(".txt") and os.path.isfile(name) and os.path.getsize(name) < SMALL)
    is_simple = not (others or keys or config.train_or_dev == "dev")
    if is_small and is_simple and {config.tokenizer, spec["kind"]} <= {"char", "byte"}:
        content = Path(name).read_bytes() if name else default_text().encode()
        text = re.sub("\r\n?", "\n", content.decode("utf-8-sig", "replace"))
        if not NOT_PLAIN.search(text):
            if spec == {"kind": "char"}:
                spec["alphabet"] = "".join(sorted(set(text)))
            chars, hashed = Chars(spec), digest([(".txt", hashlib.sha256(content).hexdigest())])
            origin = digest(1, hashed, chars.fingerprint, ["utf-8", "text", False, END])  # as its token file has
            ids = chars.encode(text)
            cut = int(len(ids) * (1 - config.val_fraction))  # one unbroken text; data/holdout.py splits documents
            val = Corpus(name, ids[cut:], [origin]) if config.val_fraction else None
            return chars, text_dataset(config, {"": Corpus(name, ids[:cut], [origin], val)})
    return require("data.text:load_files")(config, run)


class Windows:
    """Consecutive windows of tokens. Each epoch cuts them at another offset; validation covers all."""

    def __init__(self, ids: Any, block_size: int, training: bool) -> None:
        self.ids, self.block_size = ids, block_size
        self.count = max(1, len(ids) // block_size - 1) if training else math.ceil((len(ids) - 1) / block_size)
        self.offsets = len(ids) - self.count * block_size if training else 1

    def __len__(self) -> int:
        return self.count

    def get(self, index: int, seed: int) -> np.ndarray:
        start = seed % self.offsets + index * self.block_size
        return self.ids[start : start + self.block_size + 1]


def text_dataset(config: TrainerConfig, corpora: dict[str, Corpus]) -> Dataset:
    size, train, val = config.block_size, {}, {}
    for name, corpus in corpora.items():
        if (count := len(corpus.ids)) <= size:
            raise UserError(f"{corpus.name} leaves {count} tokens to train on; give more text, or lower block_size")
        train[name] = Windows(corpus.ids, size, training=True)
        if corpus.val:
            val[name] = Windows(corpus.val.ids, size, training=False)
            if not val[name]:
                raise UserError(f"{corpus.name} leaves no tokens to validate on; give more, or raise val_fraction")
    marks = [(name, corpus.fingerprint(), corpus.weight, corpus.share) for name, corpus in corpora.items()]
    val_marks = [corpora[name].val.fingerprint() for name in val]
    return Dataset(train, val, corpora, config, size, digest(marks, config.long_documents), digest(val_marks))


def text_batch(rows: list) -> Batch:
    """Each token's target is the next."""
    if len(set(map(len, rows))) != 1:  # the last row of validation may be short, and a rank may have none
        return require("data.batch:pad_rows")(rows)
    table = torch.from_numpy(np.stack(rows, dtype=np.int64))
    return Batch({"ids": table[:, :-1].contiguous(), "targets": table[:, 1:].contiguous()})
