"""Post-training data: rows are converted on every core, kept in a mapped file, and split into train and val.

The file holds a pickle of each item, and one of what is to be said about them. Then come 64-bit numbers: an entry for
each item, and the start and end of that last pickle.
"""

import gc
import os
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing import current_process
from multiprocessing.util import Finalize
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from data.batch import Example
from data.converter import Convert, Converter, Item, show_example
from data.files import cached, content_hash, progress
from data.order import Dataset
from data.readers import BadRow, Reader
from data.sources import DataSource, file_marks, refuse_overlap
from data.tokens import usable_cores
from trainer_config import TrainerConfig
from utils import UserError, digest, say, seed_from

CHUNK = 100  # rows that a worker converts at a time
FEWEST, MOST = 500, 2000  # rows that a worker is started for: enough to pay for it, and few enough to hold
START, KEY, IDENTITY, LONGEST, TOKENS = range(5)  # the columns of an entry


@dataclass
class Items:
    """Some rows of a mapped file. Each is made when it is asked for."""

    records: np.ndarray
    entries: np.ndarray
    places: np.ndarray  # of these rows among the entries

    def __len__(self) -> int:
        return len(self.places)

    def get(self, index: int, seed: int = 0) -> Item:
        start = self.entries[self.places[index], START]
        examples, about = pickle.loads(self.records[start:].data)
        return [Example(**fields) for fields in examples], about

    __getitem__ = get

    def column(self, number: int) -> np.ndarray:
        return self.entries[self.places, number]

    def longest(self) -> int:
        return int(self.column(LONGEST).max())

    def only(self, chosen: np.ndarray) -> "Items":
        return Items(self.records, self.entries, self.places[chosen])

    def kept(self) -> "Items":
        """Without the rows that were dropped."""
        return self.only(self.column(LONGEST) > 0)


def convert_chunk(converter: Converter, convert: Convert, rows: list) -> tuple:
    """A key starts with a number drawn from the prompt, so every objective holds out the same rows of a file.

    A row that is dropped keeps its place, as an item without examples. Rows with the same images and tokens have the
    same identity, in any process.
    """
    records, flaws, unread = [], [], []
    converter.notes = Counter()
    for file, where, fields, number, skipped_before in rows:
        try:
            row, prompt, made = converter.read_row(fields, file, convert)
            asked = next((message["content"] for message in prompt if message["role"] == "user"), fields)
            seed = seed_from(asked, row.get("images", "image"))
            for examples, about in made or [([], {})]:
                record = pickle.dumps((list(map(vars, examples)), about | {"where": where}))
                ids = [tuple(example.ids) for example in examples]
                longest = max(map(len, ids), default=0)
                tokens = sum(map(len, ids)) - len(ids)
                records.append((record, seed << 31 | number, hash((seed, *ids)), longest, tokens))
            if made:
                unread += row.unread()
        except (UserError, RecursionError) as error:
            flaws.append((where, error, skipped_before))
    return records, flaws, unread, converter.notes


def start_worker(_: int) -> None:
    gc.freeze()  # a fork cannot free the CUDA tensors in its parent's garbage
    # If the parent is killed, it would wait for ever to hand over its results, and keep the cache locked.
    Finalize(None, os._exit, [0], exitpriority=0)


def on_every_core(work: Callable, rows: Iterator) -> Iterator:
    """`work` of each chunk, in order. Workers are forked for each lot of rows, which they inherit, as they do `work`.

    They use neither CUDA nor the tokenizer's threads. The loader ends them with this process, and notices if one dies.
    """
    while True:
        lot: list = []
        try:
            lot += islice(rows, MOST * usable_cores())
        finally:  # the rows before one that cannot be read may hold an earlier error
            # Python lets a daemon, such as a worker of the caller's own pool, start no processes.
            workers = 0 if current_process().daemon else min(usable_cores(), len(lot) // FEWEST)
            yield from torch.utils.data.DataLoader(
                lot,  # type: ignore[arg-type]
                CHUNK,
                collate_fn=work,
                num_workers=workers,
                multiprocessing_context="fork" if workers else None,
                worker_init_fn=start_worker,
                generator=torch.Generator(),  # or it would draw from the run's
            )
        if not lot:
            return


def save_items(files: list[Path], reader: Reader, work: Callable, to: Path) -> None:
    entries, first_skipped = array("q"), ""
    counts, unread = Counter[str](), Counter[str]()
    rows = ((file, *row, reader.seen, reader.first_skipped) for file in files for row in reader.rows(file))
    with to.open("wb") as out:
        for records, flaws, names, notes in on_every_core(work, iter(progress(rows, f"reading {files[0].name}"))):
            for where, error, skipped_before in flaws:
                if not isinstance(error, BadRow | RecursionError):
                    raise UserError(f"{where}: {error}")
                reader.first_skipped = first_skipped or skipped_before  # as the reader has run ahead
                reader.bad(where, error)
                first_skipped = reader.first_skipped
            for record, *entry in records:
                entries.extend([out.tell(), *entry])
                out.write(record)
            unread.update(names)
            counts.update(notes)
        start = out.tell()
        pickle.dump((counts, unread, vars(reader)), out)
        entries.extend([start, out.tell()])
        out.write(entries)


def example_dataset(
    config: TrainerConfig, sources: dict[str, DataSource], converter: Converter, convert: Convert, cache_as: str = ""
) -> Dataset:
    """With `cache_as`, a name for what `convert` does, only the first launch, and of that one rank, converts."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]  # so that edits show
    settings = cache_as, config.block_size, config.mask_prompt, config.critical_tokens, config.critical_alpha
    counts = Counter[str]()

    def read(files: list[Path], source: DataSource) -> Items:
        save = partial(save_items, files, source.reader(), partial(convert_chunk, converter, convert))
        content = str(files), content_hash(files, source.cache), source.reading(files), converter.tokenizer.dumps()
        with TemporaryDirectory() as scratch:  # a map outlives its file's name
            folder = source.cache if cache_as else Path(scratch)
            records = np.memmap(cached(folder / f"{digest(code, settings, content)}.examples", save), mode="r")
        start, end = records[-16:].view("q")
        notes, unread, reader = pickle.loads(records[start:].data)
        Reader(**reader).report()
        if unread:
            say(f"{files[0].name}: not reading the fields {', '.join(unread)[:200]}")
        counts.update(notes)
        entries = records[end:-16].view("q").reshape(-1, 5)
        return Items(records, entries, np.arange(len(entries)))

    train: dict[str, Items] = {}
    val: dict[str, Items] = {}
    lengths, marks = [], []
    for name, source in sources.items():
        counts.clear()
        items = read(source.train, source)
        if source.val[1:] and not name:  # several files are reported one by one, unless they are one source of many
            above = os.path.commonpath(map(Path.absolute, source.val))
            held = {os.path.relpath(file, above): read([file], source).kept() for file in source.val}
        else:
            held = {name: read(source.val, source).kept()} if source.val else {}
        if held and source.is_new:
            checked = np.concatenate([some.column(IDENTITY) for some in held.values()])
            refuse_overlap(np.isin(checked, items.column(IDENTITY)).sum(), len(checked), f"rows of {source.val[0]}")
        if items and not held and config.val_fraction:
            order = items.only(items.column(KEY).argsort(stable=True))  # a row's examples share one, and stay together
            last = order.column(KEY)[max(1, round(len(items) * config.val_fraction)) - 1]
            held[name] = order.only(order.column(KEY) <= last).kept()
            if config.shuffle:
                items = order
            items = items.only(items.column(KEY) > last)
        kept = train[name] = items.kept()
        val |= held
        notes = "".join(f"; {count:,} {note}" for note, count in counts.items() if count)
        if not kept or not all(val.values()):
            fix = "give more rows" + ", or raise block_size" * ("block_size" in notes)
            raise UserError(f"{source.train[0]} leaves no rows to {'validate' if kept else 'train'} on{notes}; {fix}")
        n_held = sum(map(len, held.values()))
        say(f"{name or source.train[0].name}: {len(kept):,} rows to train on, {n_held:,} held out{notes}")
        lengths.append(kept.column(TOKENS))
        marks.append((name, content_hash(source.train, source.cache), len(kept), source.weight, source.share))
    if config.show_example:
        for example in next(iter(train.values()))[0][0]:
            say(f"---- an example; trained tokens are in ⟦ ⟧\n{show_example(example, converter.tokenizer)}")
    held_out = digest([content_hash(source.val or source.train, source.cache) for source in sources.values()])
    tokens_per_row = float(np.concatenate(lengths).mean())
    return Dataset(train, val, sources, config, tokens_per_row, digest(marks), held_out, file_marks(sources))
