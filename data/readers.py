"""Reading any data file as a stream: of text, of rows or of documents."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from data.formats import (
    BINARY_TABLE_STARTS,
    BINARY_TABLES,
    HEAD,
    TABLES,
    first_bytes,
    format_of,
    is_text,
    matching,
    open_bytes,
    refuse_unsupported,
)
from utils import UserError, say

PIECE = 1 << 18  # characters read at a time
MAX_ROW = 1 << 26  # characters in one row
UNREADABLE = re.compile("[\ud800-\udfff]")  # what undecodable bytes are read as
# Places where tokenizers split anyway, best first: cutting a text there changes none of its tokens.
SEAMS = [re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)")]


class BadRow(UserError):
    """A row that cannot be used, and why."""


def stray_nul(file: Path, line: int) -> UserError:
    return UserError(f"{file}, line {line} has a NUL byte, which no text has; remove it")


def is_unreadable(text: str) -> bool:
    return not text.isascii() and bool(UNREADABLE.search(text))


def lines_of(text: IO[str], file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW), ""), 1):
        if len(line) == MAX_ROW:
            raise UserError(f"{file}, line {number} is over {MAX_ROW:,} characters; split it, or set data.format=text")
        yield line


@dataclass
class Reader:
    """Reads a file as text, rows or documents, and counts the rows that it skips."""

    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    format: str = "auto"
    skipped: int = 0
    first_skipped: str = ""

    def bad(self, where: str, why: object) -> None:
        if not self.skip_bad_rows:
            raise UserError(f"{where}: {why}; fix the row, or set skip_bad_rows=true")
        self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or f"{where}: {why}"

    def report(self) -> None:
        if self.skipped:
            say(f"skipped {self.skipped:,} bad rows; the first is {self.first_skipped}")

    def format_of(self, file: Path) -> str:
        """A binary table is known by its first bytes, whatever its name."""
        by_name = format_of(file, self.format)
        return by_name if by_name == "tokens" else matching(first_bytes(file), BINARY_TABLE_STARTS) or by_name

    @contextmanager
    def open(self, file: Path) -> Iterator[IO[str]]:
        """The file as text, without a byte-order mark and with plain newlines."""
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        try:
            with open_bytes(file) as stream:
                self.check_start(file, stream.read(HEAD))
            with io.TextIOWrapper(open_bytes(file), encoding, errors="surrogateescape") as text:
                yield text
        except UnicodeError:
            raise UserError(f"{file} is {self.wrong_encoding()}") from None
        except Exception as error:  # each compression has its own
            from_codec = type(error).__name__ in ("error", "ZstdError", "LZMAError", "BadGzipFile", "EOFError")
            if from_codec or (isinstance(error, OSError) and error.errno is None):
                raise UserError(f"{file} is damaged or cut short ({error}); fetch or compress it again") from None
            raise

    def check_start(self, file: Path, head: bytes) -> None:
        refuse_unsupported(file, head)
        if table := matching(head, BINARY_TABLE_STARTS):
            raise UserError(f"{file} is a compressed {table} file; unpack it")
        if b"\0" in head and not codecs.lookup(self.encoding).name.startswith(("utf-16", "utf-32")):
            raise self.not_text(file, head)

    def not_text(self, file: Path, head: bytes) -> UserError:
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return UserError(f"{file} is UTF-16; set data.encoding=utf-16, or save it as UTF-8")
        if is_text(head.replace(b"\0", b"", 4)):
            return stray_nul(file, 1 + head.count(b"\n", 0, head.index(b"\0")))
        return UserError(f"{file} is binary, not {self.encoding} text; leave it out, or name its data.encoding")

    def wrong_encoding(self) -> str:
        return f"not {self.encoding} text: save it as that, or name its encoding, as in data.encoding=cp1252 or utf-16"

    def pieces(self, file: Path) -> Iterator[str]:
        """A text file, in pieces that tokenize as the whole does."""
        line, rest = 1, ""
        with self.open(file) as text:
            while block := text.read(PIECE):
                if "\0" in block:
                    raise stray_nul(file, line + block.count("\n", 0, block.index("\0")))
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
        """Each row of a table, after the words that say where it is. With `columns`, others may be left out."""
        format = self.format_of(file)
        if format in BINARY_TABLES:
            from data.tables import arrow_rows, npy_rows

            refuse_unsupported(file, first_bytes(file))
            rows = npy_rows(file) if format == "npy" else arrow_rows(file, format, columns)
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", row
        elif format in ("json", "jsonl"):
            yield from self.json_rows(file, format, columns or [])
        elif format in TABLES:
            yield from self.separated_rows(file, format)
        elif format == "lines":
            yield from self.lines(file)
        else:
            refuse_unsupported(file, first_bytes(file))
            raise UserError(f"{file} must be a table of rows: name a .jsonl, .csv or .parquet file, or set data.format")

    def lines(self, file: Path) -> Iterator[tuple[str, str]]:
        with self.open(file) as text:
            for number, line in enumerate(lines_of(text, file), 1):
                if is_unreadable(line):
                    self.bad(f"{file}, line {number}", self.wrong_encoding())
                elif line.strip():
                    yield f"{file}, line {number}", line.removesuffix("\n")

    def separated_rows(self, file: Path, format: str) -> Iterator[tuple[str, Any]]:
        from data.tables import separated_rows

        with self.open(file) as text:
            for line, row in separated_rows(lines_of(text, file), file, format, MAX_ROW):
                if isinstance(row, str):
                    self.bad(f"{file}, line {line}", row)
                elif any(map(is_unreadable, [*row, *row.values()])):
                    self.bad(f"{file}, line {line}", self.wrong_encoding())
                else:
                    yield f"{file}, line {line}", row

    def json_rows(self, file: Path, format: str, wanted: list[str]) -> Iterator[tuple[str, Any]]:
        from data.json_rows import json_lines, json_values, rows_within

        with self.open(file) as text:
            head = text.readline(PIECE)
        if format == "jsonl" and head.strip() == "[":
            raise UserError(f"{file} is one JSON array, not a row per line; rename it to end in .json")
        by_line = format == "jsonl" or re.fullmatch(r"\{.*\}\s*\n", head)  # as C4's .json files are
        with self.open(file) as text:
            values = json_lines(lines_of(text, file)) if by_line else json_values(text, file, PIECE, MAX_ROW)
            first = list(itertools.islice(values, 2))
            is_alone = format == "json" and len(first) == 1 and not is_unreadable(first[0][1])
            if is_alone and (table := rows_within(first[0][2], wanted)) is not None:
                yield from ((f"{file}, row {number}", row) for number, row in enumerate(table, 1))
                return
            for line, source, row in itertools.chain(first, values):
                if is_unreadable(source):
                    self.bad(f"{file}, line {line}", self.wrong_encoding())
                elif isinstance(row, json.JSONDecodeError):
                    self.bad(f"{file}, line {line}", f"not JSON ({row.msg}, column {row.colno})")
                else:
                    yield f"{file}, line {line}", row

    def documents(self, file: Path, field: str) -> Iterator[tuple[str, str | None]]:
        """Where each piece of text is, and the piece; None ends a document. A text file is one document."""
        if self.format_of(file) == "text":
            piece = None
            for piece in self.pieces(file):
                yield str(file), piece
            if piece is not None:
                yield str(file), None
            return
        for where, row in self.rows(file, [field]):
            if isinstance(row, dict) and field not in row:  # a spreadsheet's header may say Text
                row = {field if name.lower() == field.lower() else name: value for name, value in row.items()}
            text = row.get(field) if isinstance(row, dict) else row
            if isinstance(row, dict) and field not in row:
                fields = ", ".join(str(name)[:30] for name in list(row)[:8])
                self.bad(where, f"no field {field}, only {fields} (data.text_field chooses one)")
            elif not isinstance(text, str) or is_unreadable(text):
                self.bad(where, f"{field} is {ascii(text)[:40]}, which is not text")
            elif text:
                yield where, text
                yield where, None
