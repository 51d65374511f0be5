"""Which files a setting names, and the cache that holds what is made from them."""

import glob
import hashlib
import json
import os
import re
from pathlib import Path

from storage.atomic import cached, write_atomically
from trainer_config import SourceConfig, TrainerConfig
from utils import UserError, warn

TOKEN_SUFFIXES = (".bin", ".tokens")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


def cache_folder(setting: str | None) -> Path:
    usual = os.environ.get("TRAINLET_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "trainlet")
    folder = Path(setting or usual).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def content_hash(files: list[Path], cache: Path) -> str:
    """A hash of the files' bytes and kinds. It is remembered for as long as they are not touched."""
    stats = [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    memo = cache / f"{digest(stats)}.hash"
    if not memo.exists():
        hashes = []
        for file in files:
            with file.open("rb") as stream:
                hashes.append((kind(file), hashlib.file_digest(stream, "sha256").hexdigest()))
        write_atomically(memo, digest(hashes))
    return memo.read_text()


def kind(file: Path) -> str:
    """The suffix that is left without the compression's."""
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", file.name.lower())).suffix


def folder_files(folder: Path) -> list[Path]:
    """Everything visible. Where token files or tables make up the bulk, what came along with them is left out."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    files = [
        file
        for file in files
        if not any(part.startswith((".", "__pycache__")) for part in file.relative_to(folder).parts)
    ]
    total, kept = sum(file.stat().st_size for file in files), files
    for suffixes in (ROW_SUFFIXES, TOKEN_SUFFIXES):
        alike = [file for file in files if kind(file) in suffixes and not file.name.startswith("dataset_info")]
        bulk = 2 * sum(file.stat().st_size for file in alike) > total or any(file.name == "train.bin" for file in alike)
        kept = alike if bulk else [file for file in kept if kind(file) not in suffixes]
    if left_out := sorted(set(files) - set(kept)):
        warn(
            f"{folder}: reading {len(kept)} files, and "
            f"leaving out {len(left_out)} of another kind, such as {left_out[0].name}"
        )
    return kept


def find_files(names: list[str], cache: Path) -> list[Path]:
    files = []
    for name in names:
        if re.match("https?://", name):
            from storage.download import download

            files.append(download(name, cache / digest(name)))
            continue
        pattern = os.path.expanduser(name)
        if name.startswith("hf://"):
            from storage.download import hub_dataset

            pattern = hub_dataset(name)
        if os.path.isdir(pattern):
            found = folder_files(Path(pattern))
        else:
            matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
            found = [Path(match) for match in matches if os.path.isfile(match)]
        if not found:
            raise UserError(f"no file matches {name}; check the path, which is taken from {os.getcwd()}")
        files += found
    return list(dict.fromkeys(files))


def default_corpus(cache: Path) -> Path:
    """Real text that every Python has: its language reference."""
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak into the validation split.
    text = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    return cached(cache / f"python-reference-{digest(text)}.txt", lambda path: path.write_text(text, "utf-8"))


class DataSource:
    """One named source: its files, and how to read them."""

    def __init__(self, given: SourceConfig, config: TrainerConfig) -> None:
        data, self.cache = config.data, cache_folder(config.outputs.cache_dir)
        self.weight, self.share, self.skip_bad_rows = given.weight or 1.0, given.share, data.skip_bad_rows
        self.text_field, self.encoding = given.text_field or data.text_field, given.encoding or data.encoding
        train = given.dev if config.training.train_or_dev == "dev" else given.train
        self.train = find_files(train, self.cache) or [default_corpus(self.cache)]
        self.val = find_files(given.val, self.cache)
        if not self.val and self.holds_tokens:  # as nanoGPT and llm.c name them
            self.val = [file for file in self.train if re.search(r"(^|_)val(_|$)", file.stem)]
            beside = self.train[0].with_name("val.bin")
            self.val = self.val or [beside] * (self.train[0].name == "train.bin" and beside.exists())
        # A folder or glob may cover the validation files too, and they are never trained on.
        held = {file.resolve() for file in self.val}
        if not (apart := [file for file in self.train if file.resolve() not in held]):
            warn("data.val is the training data, so the validation loss will flatter the model")
        self.train = apart or self.train
        suspects = [file for file in self.train if re.match(r"(test|val|valid|validation)[-_.]", file.name)]
        if suspects and len(suspects) < len(self.train):
            warn(f"{suspects[0]} is among the training files; name it as data.val, or narrow data.train with a glob")

    @property
    def holds_tokens(self) -> bool:
        return self.train[0].suffix in TOKEN_SUFFIXES


def data_sources(config: TrainerConfig) -> dict[str, DataSource]:
    data = config.data
    if empty := [name for name, source in data.sources.items() if not source.train]:
        raise UserError(f"data.sources.{empty[0]}.train is empty; name its files")
    given = data.sources or {"": SourceConfig(train=data.train, val=data.val, dev=data.dev)}
    return {name: DataSource(source, config) for name, source in given.items()}
