"""Streaming readers for text, JSON Lines, JSON and Parquet, plain or compressed."""

import codecs
import gzip
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from data.files import ROW_SUFFIXES, kind
from utils import UserError, require, say

PIECE = 1 << 18  # characters read at a time
MAX_ROW = 1 << 26  # characters in one JSON row
UNREADABLE = re.compile("[\ud800-\udfff]")  # what undecodable bytes are read as
# Places where tokenizers split anyway, best first: cutting a text there changes none of its tokens.
SEAMS = [re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)")]


class BadRow(UserError):
    """A row that cannot be used, and why."""


@dataclass
class Reader:
    """Reads a file as text, rows or documents, and counts the rows that it skips."""

    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    skipped: int = 0
    first_skipped: str = ""

    def bad(self, where: str, why: object) -> None:
        if not self.skip_bad_rows:
            raise UserError(f"{where}: {why}; fix the row, or set skip_bad_rows=true")
        self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or f"{where}: {why}"

    def report(self) -> None:
        if self.skipped:
            say(f"skipped {self.skipped:,} bad rows; the first is {self.first_skipped}")

    @contextmanager
    def open(self, file: Path) -> Iterator[IO[str]]:
        """The file as text, without a byte-order mark and with plain newlines."""
        suffix = file.suffix.lower()
        if suffix in (".bz2", ".xz", ".zip", ".7z", ".tar") or kind(file) in (".bin", ".tar"):
            raise UserError(f"{file} is packed in a way that trainlet does not read; unpack it first")
        opener: Any = gzip.open if suffix == ".gz" else zstd().open if suffix.startswith(".zst") else open
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        try:
            with opener(file, "rt", encoding=encoding, errors="surrogateescape") as text:
                yield text
        except UnicodeError:
            raise UserError(f"{file} is {self.wrong_encoding()}") from None
        except Exception as error:
            if isinstance(error, EOFError | gzip.BadGzipFile) or type(error).__name__ in ("error", "ZstdError"):
                raise UserError(f"{file} is damaged or cut short ({error}); fetch or compress it again") from None
            raise

    def wrong_encoding(self) -> str:
        return f"not {self.encoding} text: save it as that, or name its encoding, as in data.encoding=cp1252 or utf-16"

    def pieces(self, file: Path) -> Iterator[str]:
        """A text file, in pieces that tokenize as the whole does."""
        line, rest = 1, ""
        with self.open(file) as text:
            while block := text.read(PIECE):
                if "\0" in block:
                    raise UserError(f"{file} is binary or UTF-16; leave it out, or set data.encoding=utf-16")
                if not block.isascii() and (odd := UNREADABLE.search(block)):
                    line += block.count("\n", 0, odd.start())
                    raise UserError(f"{file}, line {line} is {self.wrong_encoding()}")
                line, block = line + block.count("\n"), rest + block
                tail = max(0, len(block) - PIECE // 2)
                cut = next((seam.end() for pattern in SEAMS if (seam := pattern.match(block, tail))), len(block))
                cut = cut if len(block) >= PIECE else len(block)
                yield block[:cut]
                rest = block[cut:]
        if rest:
            yield rest

    def rows(self, file: Path, columns: list[str] | None = None) -> Iterator[tuple[str, Any]]:
        """Each row of a table, after the words that say where it is."""
        if kind(file) not in ROW_SUFFIXES:
            raise UserError(f"{file} must be a table of rows: name a .jsonl, .json or .parquet file")
        if kind(file) == ".parquet":
            yield from parquet_rows(file, columns)
            return
        with self.open(file) as text:
            head = text.readline(PIECE)
        if "\0" in head:
            raise UserError(f"{file} is binary or UTF-16; leave it out, or set data.encoding=utf-16")
        if kind(file) != ".json" and head.strip() == "[":
            raise UserError(f"{file} is one JSON array, not a row per line; rename it to end in .json")
        by_line = kind(file) != ".json" or re.fullmatch(r"\{.*\}\s*\n", head)  # as C4's .json files are
        with self.open(file) as text:
            for line, source, row in json_lines(text, file) if by_line else json_values(text, file):
                if not source.isascii() and UNREADABLE.search(source):
                    self.bad(f"{file}, line {line}", self.wrong_encoding())
                elif isinstance(row, json.JSONDecodeError):
                    self.bad(f"{file}, line {line}", f"not JSON ({row.msg}, column {row.colno})")
                else:
                    yield f"{file}, line {line}", row

    def documents(self, file: Path, field: str) -> Iterator[tuple[str, str | None]]:
        """Where each piece of text is, and the piece; None ends a document. A text file is one document."""
        if kind(file) not in ROW_SUFFIXES:
            started = False
            for piece in self.pieces(file):
                started = True
                yield str(file), piece
            if started:
                yield str(file), None
            return
        for where, row in self.rows(file, [field]):
            text = row.get(field) if isinstance(row, dict) else row
            if isinstance(row, dict) and field not in row:
                self.bad(where, f"no field {field}, only {', '.join(list(row)[:8])} (data.text_field chooses one)")
            elif not isinstance(text, str) or (not text.isascii() and UNREADABLE.search(text)):
                self.bad(where, f"{field} is {ascii(text)[:40]}, which is not text")
            elif text:
                yield where, text
                yield where, None


def zstd() -> Any:
    try:
        from compression import zstd as module  # type: ignore[import-not-found,unused-ignore]
    except ImportError:  # before Python 3.14
        return require("backports.zstd")
    return module


def json_lines(text: IO[str], file: Path) -> Iterator[tuple[int, str, Any]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise UserError(f"{file}, line {number} is over {MAX_ROW:,} characters; put one row on each line")
        if line := line.lstrip("\ufeff").strip():  # files joined with cat keep their byte-order marks
            try:
                yield number, line, json.loads(line)
            except json.JSONDecodeError as error:
                yield number, line, error


def json_values(text: IO[str], file: Path) -> Iterator[tuple[int, str, Any]]:
    """The items of a JSON array, or values one after another, without holding the file."""
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    buffer, line = text.read(PIECE), 1
    in_array = buffer.lstrip().startswith("[")
    at = buffer.index("[") + 1 if in_array else 0
    line += buffer.count("\n", 0, at)
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        try:
            row, end = decode(buffer, start)
        except json.JSONDecodeError as error:
            if len(buffer) - at < MAX_ROW and (more := text.read(max(PIECE, len(buffer) - at))):
                buffer, at = buffer[at:] + more, 0
                continue
            if buffer[start:].strip() == ("]" if in_array else ""):
                return
            line += buffer.count("\n", at, error.pos)
            raise UserError(f"{file}, line {line}: not JSON, or cut short ({error.msg}); fix it") from None
        yield line + buffer.count("\n", at, start), buffer[start:end], row
        line, at = line + buffer.count("\n", at, end), end


def parquet_rows(file: Path, columns: list[str] | None) -> Iterator[tuple[str, Any]]:
    arrow, number = require("pyarrow"), 0
    try:
        table = require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        known = columns and set(columns) <= set(table.schema_arrow.names)
        for batch in table.iter_batches(256, columns=columns if known else None):
            for row in batch.to_pylist():
                number += 1
                yield f"{file}, row {number}", row
    except arrow.ArrowException as error:
        raise UserError(f"{file} is no sound Parquet file ({error}); fetch or write it again") from None
