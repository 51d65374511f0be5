"""Pretraining data of any size, format and tokenizer: from its sources, through token files, to a Dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from data import Corpus, text_dataset
from data.holdout import Spans, check_apart, hold_out
from data.order import Dataset
from data.sources import DataSource, data_sources, file_marks
from data.stream import Documents
from data.tokenizer import Tokenizer, read_tokenizer
from data.tokens import open_stream
from data.vocabulary import run_tokenizer
from trainer_config import TrainerConfig
from utils import require


def load_files(config: TrainerConfig, run: Path | None) -> tuple[Tokenizer, Dataset]:
    sources = data_sources(config, is_new=not run)
    tokenizer = read_tokenizer(run) if run else run_tokenizer(config, sources, None, chat=False)
    return tokenizer, files_dataset(config, sources, tokenizer)


def open_corpus(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Corpus:
    stream = open_stream(files, source, tokenizer)
    return Corpus(files[0], stream, stream.origins, None, source.weight, source.share)


def files_dataset(config: TrainerConfig, sources: dict[str, DataSource], tokenizer: Tokenizer) -> Dataset:
    corpora = {}
    for name, source in sources.items():
        source.say_what_is_unread()
        train = open_corpus(source.train, source, tokenizer)
        if source.whole:
            train = require("data.estimate:scaled_up")(train, source, tokenizer)
        if source.val:
            held = open_corpus(source.val, source, tokenizer)
            if config.val_tokens and not config.sources:  # that many targets
                held = held._replace(ids=Spans(held.ids, [range(len(held.ids))[: config.val_tokens + 1]]))
            corpora[name] = train._replace(val=held)
            if source.is_new:
                check_apart(corpora[name], tokenizer.end_id)
        else:
            corpora[name] = hold_out(train, config, tokenizer.end_id, len(source.train))
    data, policy = text_dataset(config, corpora), config.long_documents
    data.files = file_marks(sources)
    if policy == "keep":
        return data
    documents = {name: Documents(rows, tokenizer.end_id, policy) for name, rows in data.train.items()}
    val = {name: Documents(rows, tokenizer.end_id, "windows") for name, rows in data.val.items()}
    lengths = np.concatenate([rows.lengths - 1 for rows in documents.values()]).clip(max=config.block_size)
    return replace(data, train=documents, val=val, tokens_per_row=float(lengths.mean()))
