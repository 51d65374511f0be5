"""What a corpus comes to, judged by its start: for `dry_run`, and for fetching no more than a budget needs."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from timeit import timeit
from typing import Any, NamedTuple

from data import Corpus
from data.files import cached
from data.holdout import Spans
from data.listing import size_of
from data.readers import Reader
from data.sources import DataSource
from data.text import load_files
from data.tokenizer import Tokenizer
from data.tokens import usable_cores
from trainer_config import DataConfig, TrainerConfig
from utils import UserError, digest, say

SAMPLE = 1 << 22  # characters


class Whole(NamedTuple):
    """The corpus that a sample stands for."""

    files: int
    size: float  # of the files, in bytes
    samples: float  # how many times as long it is


class WatchedReader(Reader):
    """It shows the file that it has open as text."""

    text: Any = None

    @contextmanager
    def open(self, file: Path) -> Iterator:
        with super().open(file) as self.text:
            yield self.text
        self.text = None


def read_sample(files: list[Path], source: DataSource) -> tuple[Path, float]:
    """A file of their first documents, and how many of their bytes it stands for."""
    reader, rows = WatchedReader(**vars(source.reader())), []
    seen = kept = size = 0
    for file in files:
        read = file.stat().st_size
        for _, text in reader.documents(file, source.how.text_field):
            seen += len(text or "")
            if kept < SAMPLE:
                rows.append(json.dumps({"text": text}))
                kept = seen
            elif reader.text:  # Parquet and Arrow cannot tell how far they are, and are counted to their end
                read = os.lseek(reader.text.fileno(), 0, os.SEEK_CUR)
                break
        size += read
        if kept >= SAMPLE:
            break
    sample = cached(source.cache / f"sample-{digest(rows)}.jsonl", lambda to: to.write_text("\n".join(rows)))
    return sample, size * (kept or 1) / (seen or 1)


def take_sample(source: DataSource, count: int) -> Whole | None:
    """Put one in place of the source's `count` files, of which some may not have been fetched, unless they are few."""
    sampled: float = size_of(source.train)
    size = sampled * count / len(source.train)
    if count == len(source.train) and (source.holds_tokens or size < SAMPLE):
        return None
    if not source.holds_tokens:
        sample, sampled = read_sample(source.train, source)
        source.train, source.val = [sample], source.val and [read_sample(source.val, source)[0]]
        source.how, source.format = DataConfig.model_construct(), "auto"
    return Whole(count, size, size / sampled)


def scaled_up(sample: Corpus, source: DataSource, tokenizer: Tokenizer) -> Corpus:
    """The sample's tokens over and over, as long as the whole would be."""
    (files, size, samples), once = source.whole, range(len(sample.ids))
    repeats, rest = divmod(int(len(once) * samples), len(once))
    ids = Spans(sample.ids, [once] * repeats + [once[:rest]])
    say(f"estimated from a sample: {len(ids):,} tokens in {files:,} files of {size / 1e9:.2f} GB")
    if not source.holds_tokens:
        some = sample.ids[:100_000].tolist()
        text = tokenizer.decode(some)
        each = timeit(lambda: tokenizer.encode(text, specials=True), number=1) / len(some)
        seconds = each * len(ids) // usable_cores()
        disk = samples * sample.ids.files[0].path.stat().st_size / 1e9
        say(f"tokenizing: {disk:.2f} GB of cache, and at least {timedelta(seconds=seconds)} on {usable_cores()} cores")
    return sample._replace(ids=ids)


def fit_files_to_budget(config: TrainerConfig) -> None:
    """As if each file had as many tokens as the first."""
    if not config.max_tokens or config.sources or (config.objective, config.init_from) != ("pretrain", "scratch"):
        raise UserError("max_files=auto needs max_tokens and data.train, in pretraining from scratch; give a number")
    config.max_files = 1
    with redirect_stdout(io.StringIO()):
        each = len(load_files(config, None)[1].train[""].ids)
    config.max_files = int(config.max_tokens // each) + 1
    say(f"max_files={config.max_files}, for {config.max_tokens:,.0f} tokens at {each:,} a file")
