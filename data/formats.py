"""What a file is: by its name, and where names mislead, by its first bytes."""

import codecs
import os
import re
import sys
from pathlib import Path
from typing import IO

import numpy as np

from utils import UserError, require

BY_SUFFIX = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".jl": "jsonl", ".jsonlines": "jsonl", ".json": "json",
    ".csv": "csv", ".psv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet", ".parq": "parquet",
    ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow",
    ".bin": "tokens", ".tokens": "tokens", ".npy": "tokens",
    ".zip": "archive", ".npz": "archive", ".tar": "archive", ".tgz": "archive",
}  # fmt: skip
TEXT_TABLES = ("jsonl", "json", "csv", "tsv", "plain_tsv")
BINARY_TABLES = ("parquet", "arrow", "npy")
TABLES = TEXT_TABLES + BINARY_TABLES
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {  # by the module that reads each
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY|\x17rE)",
    "lzma": rb"\xfd7zXZ\0",
    ZSTD: rb"\x28\xb5\x2f\xfd|P\x2a\x4d\x18",
}
BINARY_TABLE_STARTS = {"parquet": rb"PAR1[\x00-\x1f]", "arrow": rb"ARROW1\0|\xff{4}..\0\0"}
# By how they start, files that hold no corpus which trainlet reads: what they are, and what to do.
UNSUPPORTED = {
    rb"%PDF-\d": "a PDF; convert it to text, as with pdftotext",
    rb"PK\x03\x04.*word/": "a Word document (docx); convert it to text",
    rb"PK\x03\x04.*xl/": "an Excel workbook (xlsx); save it as CSV",
    rb"PK\x03\x04.*application/(epub|vnd\.oasis)": "an e-book or an OpenDocument file; convert it to text",
    rb"PK\x03\x04.*/data\.pkl": "a torch.save file, which is never unpickled; save its ids with numpy.save",
    rb"PK\x03\x04.*\[Content_Types\]": "an Office document; convert it to text",
    rb"PK\x03\x04": "a zip archive; rename it to end in .zip",
    rb"\xd0\xcf\x11\xe0": "an old Word or Excel file; save it as text or CSV",
    rb"\{\\rtf1": "an RTF document; convert it to text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18|.{257}ustar(\0|  \0)": "an archive; unpack it",
    rb"\x89PNG|\xff\xd8\xff[\xe0\xe1\xdb]|GIF8[79]a.{2,9}\0|RIFF....(WEBP|WAVE)": "a picture or a sound; make it text",
    rb"SQLite format 3\0": "an SQLite database; save its rows as Parquet or JSON Lines",
    rb"\x89HDF\r\n": "an HDF5 file; save its rows as Parquet or JSON Lines",
    rb"\x80[\x04\x05]\x95": "a pickle, which is never unpickled; save its rows as Parquet or JSON Lines",
    rb"GGUF.\0\0\0|...\0{5}\{\"": "a model's weights; name a model with init_from",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
BESIDE_IDS = r"\.(idx|index|metadata|loss|pkl)$"  # what the usual corpus tools write beside their token files
HEAD = 1 << 14  # bytes that a file is judged by


def kind(file: Path) -> str:
    """The suffix that is left without the compression's."""
    return os.path.splitext(re.sub(r"\.(gz|zst|zstd|bz2|xz)$", "", file.name.lower()))[1]


def format_of(file: Path, asked: str = "auto") -> str:
    """`text`, `lines`, `tokens`, `archive` or one of TABLES. What is `asked` decides for all that is stored as text.

    `asked` may also be `ids`, which is `auto` for a run with a token_dtype: a binary file of any name is then tokens.
    """
    suffix, is_auto = kind(file), asked in ("auto", "ids")
    found = BY_SUFFIX.get(suffix, "text")
    head = first_bytes(file) if found in ("text", "tokens") else b""
    if head.startswith(b"\x93NUMPY") and open_array(file).dtype.kind in "US":
        return "npy"
    if found == "text":
        may_be_ids = asked == "ids" and suffix == file.suffix != ".txt" and not re.search(BESIDE_IDS, suffix)
        found = matching(head, BINARY_TABLE_STARTS) or ("tokens" if may_be_ids and not is_text(head) else found)
    elif found == "tokens" and (is_text(head) or (suffix == ".bin" and not is_auto)):
        found = "text"  # WikiText's files are named .tokens
    return found if is_auto or found not in ("text", *TEXT_TABLES) else asked


def matching(head: bytes, starts: dict[str, bytes]) -> str | None:
    return next((name for name, start in starts.items() if re.match(start, head, re.DOTALL)), None)


def open_bytes(file: Path) -> IO[bytes]:
    """Unpacked as they are read. The bytes tell how, as a browser may have unpacked a download without renaming it."""
    name = matching(first_bytes(file), COMPRESSIONS)
    library = require(name or "io")
    if name == ZSTD:  # by default it refuses what `zstd --long=31` makes
        return library.open(file, options={library.DecompressionParameter.window_log_max: 31})
    return library.open(file, "rb")


def first_bytes(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(HEAD)


def is_text(head: bytes) -> bool:
    """Ids of two bytes or more do not pass for UTF-8 for long."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return len(text) >= 16 and not re.search(r"^trainlet tok|[\x00-\x08\x0e-\x1a\x1c-\x1f]", text)


def refuse_unsupported(file: Path, head: bytes) -> None:
    for start, what in UNSUPPORTED.items():
        if re.match(start, head, re.DOTALL):
            raise UserError(f"{file} is {what}, or leave it out")


def open_array(file: Path) -> np.memmap:
    try:
        return np.lib.format.open_memmap(file, "r")
    except ValueError:
        problem = "is no plain .npy file, is cut short, or holds pickled objects, which are never loaded"
        raise UserError(f"{file} {problem}; write it again with numpy.save, as integers or with dtype=str") from None
