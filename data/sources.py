"""The sources of a run's data: which of their files train, which validate, and how they are read."""

import os
import re
from pathlib import Path
from typing import Any

from checkpoint import run_folder
from data.files import cache_folder, default_corpus
from data.formats import TABLES, TEXT_TABLES, first_bytes, format_of, kind
from data.listing import VALIDATION, find_files, holds_visibly, some_of, split_folders, splits_of
from data.readers import Reader
from settings import changed, validate
from trainer_config import Files, Positive, Reading, Section, Size, TrainerConfig
from utils import UserError, require, say, seed_from

FILES_LOOKED_AT = 20
MARKED = 1024  # bytes

# What a suffix usually means. Only another format becomes a part of the names in the cache.
USUAL = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".bin": "tokens",
    ".tokens": "tokens",
}
READ_BY = {  # the keys that only some formats need
    "text_field": TABLES,
    "skip_bad_rows": (*TABLES, "lines"),
    "encoding": ("text", "lines", *TEXT_TABLES),
    "format": ("text", "lines", *TEXT_TABLES),
    "token_dtype": ("tokens",),
    "columns": TABLES,
    **dict.fromkeys(["mask_documents", "val_parts"], (*TABLES, "lines", "tokens", "several")),  # one text is one
}


class SourceConfig(Reading):
    """One part of a mixture of data. It is read as the `data` section says, unless it has its own keys for that."""

    train: Files = []
    val: Files = []
    dev: Files = []
    max_files: Size | None = None
    weight: Positive | None = None  # multiplies the source's size
    share: Positive | None = None  # or: its share of all rows, whatever its size

    @classmethod
    def with_defaults(cls, values: dict) -> dict:
        return {key: value for key, value in values.items() if value is not None}


def refuse_overlap(found: int, checked: int, what: str) -> None:
    if 2 * found > checked:
        raise UserError(
            f"{found:,} of {checked:,} {what} are also in the training data, so val/loss would flatter the model; "
            "take them out of it, or drop data.val; eval_train=true scores training rows"
        )


class DataSource:
    """One named source: its files, and how to read them."""

    def __init__(self, given: SourceConfig, config: TrainerConfig, is_new: bool = False) -> None:
        self.is_new = is_new and not config.eval_only  # and so not yet checked
        self.cache, self.weight, self.share = cache_folder(config.cache_dir), given.weight or 1.0, given.share
        self.how = config.data.model_copy(update=given.model_dump(exclude_unset=True))
        self.format = "ids" if self.how.format == "auto" != self.how.token_dtype else self.how.format
        train = given.dev if config.train_or_dev == "dev" else given.train
        if config.train_or_dev == "dev" and not train:
            raise UserError("train_or_dev=dev needs data.dev=FILE")
        most: Any = self.how.max_files
        only_estimates = config.dry_run and config.objective == "pretrain"
        unfetched: list = []
        found = find_files(train, self.cache, self.format, config.pinned, 1 if only_estimates else most, unfetched)
        self.train = found or [default_corpus(self.cache)]
        self.val = find_files(given.val, self.cache, self.format, config.pinned, 1 if only_estimates else None)
        self.holds_tokens = format_of(self.train[0], self.format) == "tokens"
        for folder in split_folders(self.val):
            raise UserError(f"{folder} has several splits; name one as data.val, as in {self.val[-1].parent}")
        self.take_splits(named=set(map(Path, train)))
        if not self.val and self.holds_tokens:  # as nanoGPT and llm.c name them
            self.val = [file for file in self.train if re.search(r"(^|_)val(_|$)", file.stem)]
            beside = self.train[0].with_name("val.bin")
            if not self.val and self.train[0].name == "train.bin" and beside.exists():
                self.val = [beside]
        if self.val and not given.val and "data.val_fraction" in changed(config):
            say(f"note: val_fraction does nothing here, as the data brings its own validation split: {self.val[0]}")
        # A folder or glob may cover the validation files too, and they are never trained on.
        if held := set(map(os.path.realpath, self.val)):
            self.train = [file for file in self.train if os.path.realpath(file) not in held] or self.train
        count = len((self.train + unfetched)[:most])
        self.train = self.train[:most]
        self.whole: Any = require("data.estimate:take_sample")(self, count) if only_estimates else None

    def take_splits(self, named: set[Path]) -> None:
        """Of the splits in a folder or a pattern, only `train` is trained on. A file that is `named` always is."""
        splits = splits_of(self.train)
        others = {file: split for file, split in splits.items() if split != "train" and file not in named}
        if len(others) == len(splits):
            raise UserError(f"{self.train[0].parent.parent} has no split named train; name the folder of one")
        self.train = [file for file in splits if file not in others]
        if not self.val and (found := [file for file in others if re.fullmatch(VALIDATION, others[file])]):
            self.val = found
            say(f"validating on {some_of(found)}")
        if unread := others.keys() - self.val:
            say(f"leaving out other splits: {some_of(unread)}")

    def reader(self) -> Reader:
        how, is_alone = self.how, len(self.train + self.val) == 1 and not self.how.sources
        return Reader(how.encoding, how.skip_bad_rows, self.format, how.columns, how.separator, is_alone)

    def reading(self, files: list[Path]) -> list[object]:
        """All but their bytes that decides what is read from `files`. It names things in the cache."""
        unusual = {found for file in files if (found := format_of(file, self.format)) != USUAL.get(kind(file), "text")}
        newer = filter(None, [self.how.separator, self.how.columns])
        return [self.how.encoding, self.how.text_field, self.how.skip_bad_rows, *sorted(unusual), *newer]

    def fields(self, file: Path) -> list[str]:
        """Those of its first row, if it is a table."""
        if format_of(file, self.format) not in TABLES:
            return []
        _, row = next(self.reader().rows(file), ("", None))
        return list(row) if isinstance(row, dict) else []

    def say_what_is_unread(self) -> None:
        """For pretraining, by the first lines of the first files. Each thing is said of one file only."""
        remarks = {self.remark_on(file): file for file in reversed(self.train[:FILES_LOOKED_AT])}
        for remark in filter(None, remarks):
            say(f"note: {remarks[remark]}: {remark}")

    def remark_on(self, file: Path) -> str | None:
        names, field = self.fields(file), self.how.text_field
        if field in names and (others := ", ".join(name for name in names if name != field)):
            return f"training on the field {field}, and not on {others[:200]}"
        if self.format == "auto" and format_of(file) == "text":
            with self.reader().open(file) as text:
                head = text.read(1 << 12)
            if re.match(r'\s*(\[\s*)?\{\s*"[^"]+"\s*:', head):
                return "it is read as plain text, but looks like JSON; set data.format to jsonl, json or text"
            if re.match(rf'(.*[,;\t|])?"?{re.escape(field)}"?[,;\t|\n]', head):
                return "it is read as plain text, but starts as a table does; set data.format to csv or text"
        return None


def data_sources(config: TrainerConfig, is_new: bool = False) -> dict[str, DataSource]:
    """By their names in a mixture. A lone source has the name "". A new run is also told of keys that do nothing."""
    data = config.data
    if data.max_files == "auto":
        require("data.estimate:fit_files_to_budget")(config)
    given = {name: validate(SourceConfig, values) for name, values in data.sources.items()}
    if given and (data.val or data.dev or not all(part.train for part in given.values())):
        raise UserError("data.sources replaces data.train, val and dev; give each source its own, and at least train")
    if any(part.share for part in given.values()) and any(part.weight or not part.share for part in given.values()):
        raise UserError("data.sources: give all a share, or all a weight")
    parts = given or {"": SourceConfig(train=data.train, val=data.val, dev=data.dev)}
    sources = {name: DataSource(part, config, is_new) for name, part in parts.items()}
    if is_new:
        folder = run_folder(config.out_dir, config.pretrained_models)
        for part in parts.values():
            for name in part.train + part.val + config.tasks + config.prompts:
                if holds_visibly(Path(name).expanduser(), folder):
                    raise UserError(f"{folder} lies in {name}, and would be read as data; choose another out_dir")
        note_idle_keys("data", data, list(sources.values()))
        for name, part in given.items():
            note_idle_keys(f"data.sources.{name}", part, [sources[name]])
    return sources


def file_marks(sources: dict[str, DataSource]) -> dict[str, int]:
    """A quick checksum of each training file: of its size, its start, its middle and its end."""
    marks = {}
    for file in (file for source in sources.values() for file in source.train):
        size, samples = file.stat().st_size, []
        with file.open("rb") as stream:
            for at in (0, size // 2, max(0, size - MARKED)):
                stream.seek(at)
                samples.append(stream.read(MARKED))
        marks[str(file)] = seed_from(size, samples)
    return marks


def note_idle_keys(scope: str, given: Section, sources: list[DataSource]) -> None:
    formats = {format_of(file, source.format) for source in sources for file in source.train + source.val}
    if any(source.train[1:] or source.how.separator.encode() in first_bytes(source.train[0]) for source in sources):
        formats.add("several")
    for key in given.model_dump(include=set(READ_BY), exclude_defaults=True):
        if not formats.intersection(READ_BY[key]):
            say(f"note: {scope}.{key} does nothing without files of the kinds {', '.join(READ_BY[key])}")
