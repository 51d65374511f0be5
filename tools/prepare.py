"""Do the slow work on a corpus ahead of time.

    python -m tools.prepare [RECIPE.yaml] data.train=CORPUS ...    tokenize it into the cache, as train.py would
    python -m tools.prepare shard=big.jsonl to=FOLDER              split a table into .jsonl.zst files

Both go on where they stopped after an interruption. The first takes train.py's keys.
"""

import itertools
import json
from pathlib import Path

import torch

from data.files import cache_folder, cached, clear_temporary, content_hash, progress
from data.formats import ZSTD
from data.readers import Reader
from data.stream import Stream
from errors import exit_with_help
from objectives import make_task
from options import parse_options
from settings import read_launch, split_arguments
from train import Task
from trainer_config import Section, Size
from utils import UserError, digest, replacing, require, run_command, say, write_atomically


class ShardOptions(Section):
    """The keys for splitting a table."""

    shard: str  # the table to split: JSON Lines, JSON, CSV, Parquet or Arrow
    to: str  # the folder for the shards
    rows: Size = 100_000  # rows per shard
    encoding: str = "utf-8"  # the file's encoding
    skip_bad_rows: bool = False  # count and skip rows that cannot be read, up to half of them


def shard(options: ShardOptions) -> None:
    file, to, reader = Path(options.shard), Path(options.to), Reader(options.encoding, options.skip_bad_rows)
    origin, mark = f"{content_hash([file], cache_folder(None))} {options.rows} {options.encoding}", to / ".origin"
    if any(to.glob("[!.]*")) and not (mark.exists() and mark.read_text() == origin):
        raise UserError(f"{to} holds other files than these shards; choose an empty folder")
    to.mkdir(parents=True, exist_ok=True)
    write_atomically(mark, origin)
    clear_temporary(to, of="shard-.*")
    rows = progress(row for _, row in reader.rows(file))
    count = 0
    for index, group in itertools.groupby(enumerate(rows), lambda pair: pair[0] // options.rows):
        path, count = to / f"shard-{index:05d}.jsonl.zst", index + 1
        if not path.exists():
            with (
                replacing(path) as scratch,
                require(ZSTD).open(scratch, "wt", encoding="utf-8", errors="backslashreplace") as out,
            ):
                out.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for _, row in group)
    reader.report()
    say(f"{count} shards in {to}")


def token_files(stream: Stream, task: Task) -> Path:
    """A name that `data.train` takes for the stream's files, which have their tokenizer beside them."""
    paths = [file.path for file in stream.files]
    if not stream.files[0].origin:  # another program made them
        return paths[0]

    def link(to: Path) -> None:
        to.mkdir()
        for number, path in enumerate(paths):
            (to / f"{number:06d}.tokens").symlink_to(path.absolute())
        (to / "000000.json").write_text(task.tokenizer.dumps(), "utf-8")

    folder = cached(cache_folder(task.config.cache_dir) / digest(list(map(str, paths))), link)
    return folder / ("*.tokens" if paths[1:] else "000000.tokens")


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        exit_with_help(__doc__, {"to split a table": ShardOptions})
    if "shard" in split_arguments(argv)[1]:
        return shard(parse_options(ShardOptions, argv, __doc__))
    task = make_task(read_launch(argv), torch.device("cpu"), "float32")  # which reads its data
    for source in () if task.chat or task.config.dry_run else task.data.sources.values():
        for corpus in filter(None, (source, source.val)):
            stream = getattr(corpus.ids, "whole", corpus.ids)
            say(f"{corpus.name}: {len(corpus.ids):,} tokens in {token_files(stream, task)}")


if __name__ == "__main__":
    run_command(main)
