"""The rows of CSV, TSV, JSON, Parquet, Arrow and .npy files. Each comes after its place in the file."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from data.files import explaining
from data.formats import first_bytes, open_array, refuse_unsupported
from utils import UserError, require

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # for a table of one column, whose commas a spreadsheet may leave unquoted
ROWS_AT_ONCE = 256
CHAT_COLUMNS = "messages|conversations?|instruction|prompt|question|chosen(_messages)?|completion|response|output"


def title_length(head: list[str], wanted: Any) -> int:
    """How many of these lines stand above a header that follows an empty row, and has a column that is read."""
    names = "|".join(map(re.escape, wanted)) or CHAT_COLUMNS
    for number, line in enumerate(head):
        is_apart = not number or not head[number - 1].strip(SEPARATORS + ' "\n')
        if is_apart and re.search(rf'(?i)(^|[{SEPARATORS}])[ "]*({names})[ "]*($|[{SEPARATORS}])', line):
            return number
    return 0


def separated_rows(lines: Iterator[str], file: Path, format: str, longest: int, wanted: Any) -> Iterator[tuple]:
    """Each row's first line, its text, and the row or what is wrong with it. The first row names the columns."""
    csv.field_size_limit(longest)
    head = list(itertools.islice(lines, 10))
    title = title_length(head, wanted)
    lines = itertools.chain(head[title:], lines)
    skipped, header = next(((number, line) for number, line in enumerate(lines, title) if line.strip()), (0, ""))
    commonest = max(NO_SEPARATOR + SEPARATORS, key=re.sub(r'"[^"]*"', "", header).count)  # outside quotes
    separator = commonest if format == "csv" or "\t" not in header else "\t"
    if re.fullmatch(r"sep=.\n", header):  # Excel's hint
        separator, skipped, header = header[4], skipped + 1, next(lines, "")
    quoting: Any = csv.QUOTE_NONE if format == "plain_tsv" else csv.QUOTE_MINIMAL
    spaced = header.count(f"{separator} ") == header.count(separator) > 0  # as typed by hand
    rows = itertools.chain([header], lines)
    reader = csv.reader(rows, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells) or (names and [c.strip("\ufeff ") for c in cells] == names):
                pass  # an empty row, or the header again in files that were joined
            elif not names:
                names = [cell.strip() for cell in cells]
                if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                    raise UserError(f"{file} has two columns named {twice[0]}; rename one")
            elif format == "tsv" and any(0 < cell.count("\n") * (len(names) - 1) <= cell.count("\t") for cell in cells):
                raise UserError(
                    f"{file}, line {line}: a quote here may open one long cell, or be text; "
                    "set data.format=plain_tsv if it is text, or else csv"
                )
            elif len(cells) < len(names) or any(cells[len(names) :]):
                problem = f"{len(cells)} cells under a header of {len(names)} ({', '.join(names)[:80]})"
                yield f"line {line}", "", ValueError(problem)
            else:
                yield f"line {line}", "".join(names + cells), dict(zip(names, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        fix = 'write a quote in a cell as "", or for TSV whose quotes are just text, set data.format=plain_tsv'
        raise UserError(f"{file}, line {line}: its quotes do not pair up ({error}); {fix}") from None


def json_values(text: IO[str], file: Path, piece: int, longest: int) -> Iterator[tuple[str, str, Any]]:
    """The items of a JSON array, or values one after another, without holding the file."""
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    buffer = text.read(piece)
    closing = "]" if buffer.lstrip().startswith("[") else ""
    at = buffer.index("[") + 1 if closing else 0
    line = 1 + buffer.count("\n", 0, at)
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        try:
            row, end = decode(buffer, start)
        except RecursionError:
            raise UserError(f"{file}, line {line}: a value is nested too deeply; flatten or remove it") from None
        except json.JSONDecodeError as error:
            if len(buffer) - at >= longest:
                raise UserError(f"{file}, line {line}: a value is over {longest:,} characters; split it") from None
            if more := text.read(max(piece, len(buffer) - at)):
                buffer, at = buffer[at:] + more, 0
                continue
            if buffer[start:].strip() == closing:
                return
            line += buffer.count("\n", at, error.pos)
            raise UserError(f"{file}, line {line}: not JSON, or cut short ({error.msg}); fix it") from None
        line += buffer.count("\n", at, start)
        yield f"line {line}", buffer[start:end], row
        line += buffer.count("\n", start, end)
        at = end


def is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def rows_within(table: Any, wanted: list[str]) -> list | None:
    """If a file's only value is a whole table, its rows. The comments name pandas' `orient`."""
    if not isinstance(table, dict) or not table:
        return None
    parts, data = list(table.values()), table.get("data")
    if isinstance(data, list) and table.keys() <= {"data", "columns", "index", "name", "schema", "version"}:
        names = table.get("columns")  # split; or without them, table
        return [dict(zip(names, row, strict=False)) if names and isinstance(row, list) else row for row in data]
    are_mappings = all(isinstance(part, dict) for part in parts)
    if all(map(is_numbered, parts)) or (are_mappings and table.keys() & wanted):  # columns, its default
        return [{name: column.get(index) for name, column in table.items()} for index in parts[0]]
    if is_numbered(table) or (are_mappings and parts[0].keys() & wanted):  # index, or a Series
        return parts
    are_columns = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    if are_columns and any(isinstance(cell, str | list) for part in parts for cell in part):  # as `to_dict` gives
        return [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None


def binary_rows(file: Path, format: str, wanted: Any) -> Iterator:
    refuse_unsupported(file, first_bytes(file))
    if format == "npy":
        for text in open_array(file).flat:
            yield text.decode(errors="surrogateescape") if isinstance(text, bytes) else str(text)
        return
    kinds = require("pyarrow").ArrowException, OSError
    with explaining(f"{file} is no sound {format.title()} file", "fetch or write it again", kinds):
        if format == "parquet":
            table = require("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = [name for name in wanted if name in table.schema_arrow.names]
            batches = table.iter_batches(ROWS_AT_ONCE, columns=columns or None)
        elif first_bytes(file).startswith(b"ARROW1"):  # Feather; `datasets` writes streams
            batches = require("pyarrow.dataset").dataset(file, format="ipc").to_batches(batch_size=ROWS_AT_ONCE)
        else:
            batches = require("pyarrow.ipc").open_stream(file)
        for batch in batches:
            yield from batch.to_pylist()
