"""The rows of JSON files: an array of rows, or a table as pandas and `datasets` save one."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from utils import UserError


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
