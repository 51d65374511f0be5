"""Token files: making them from text, once, and reading ours, nanoGPT's and llm.c's through memory maps.

Ours is a 1,024-byte header, MAGIC and then JSON padded with spaces, followed by little-endian ids.
Every document is followed by the end token.
"""

import json
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from data.bare_ids import bin_layout, npy_layout
from data.files import cached_each, file_hashes, progress
from data.formats import format_of
from data.meta import meta_spec, read_meta
from data.readers import PIECE, Reader
from data.sources import DataSource
from data.stream import Stream, TokenFile
from data.tokenizer import GPT2_SIZE, Tokenizer
from utils import UserError, digest, read_json

FORMAT, MAGIC, HEADER = 1, b"trainlet tokens\n", 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that llm.c's header starts with
PADDING = 128  # ids by which a vocabulary may have been rounded up

Job = list[tuple[str, str | None]]


def own_tokenizer(path: Path, size_of_other: int) -> Tokenizer | None:
    """The one that a token file came with, beside it. A meta.pkl that only counts the ids may mean that other one's."""
    beside = path.with_suffix(".json") if path.suffix == ".tokens" else path.with_name("meta.pkl")
    if not beside.exists():
        return None
    if path.suffix == ".tokens":
        return Tokenizer(read_json(beside))
    names, are_named = read_meta(beside)
    return Tokenizer(meta_spec(names)) if are_named or abs(len(names) - size_of_other) >= PADDING else None


def open_token_file(path: Path, tokenizer: Tokenizer, asked: str = "auto") -> TokenFile:
    """`asked` is data.token_dtype."""
    with path.open("rb") as stream:
        head, stat = stream.read(HEADER), path.stat()
    offset, dtype, length, origin, rows = 0, "<u2", 0, "", (0, 0, "")
    if head.startswith(MAGIC) and len(head) == HEADER:
        header = json.loads(head[len(MAGIC) :])
        if header["format"] > FORMAT:
            raise UserError(f"{path} has format {header['format']}, from a newer trainlet; upgrade trainlet")
        if header["tokenizer"] != tokenizer.fingerprint:
            raise UserError(
                f"{path} was made with another tokenizer; give the text instead, or the .json that was beside it"
            )
        offset, dtype, length, origin = HEADER, header["dtype"], header["tokens"], header["origin"]
        rows = header.get("rows", 0), header["skipped"], header["first_skipped"]
    elif (magic := int.from_bytes(head[:4], "little")) in LLMC_TYPES:
        offset, dtype, length = HEADER, LLMC_TYPES[magic], int.from_bytes(head[8:12], "little")
        if dtype == "<u2" and tokenizer.base.size != GPT2_SIZE:
            raise UserError(f"{path} holds gpt2 tokens, and this run has another tokenizer; give text instead")
    elif path.suffix != ".tokens":
        is_array = head.startswith(b"\x93NUMPY")
        offset, dtype, length = npy_layout(path) if is_array else bin_layout(path, asked, tokenizer.size)
    if not (length or origin) or stat.st_size != offset + length * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is empty, cut short or no token file; delete it and make it again")
    return TokenFile(path, offset, dtype, length, stat.st_mtime_ns, origin, rows)


def open_stream(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Stream:
    ready = [file for file in files if format_of(file, source.format) == "tokens"]
    if ready and len(ready) < len(files):
        raise UserError(f"{ready[0]} is a token file among texts; make each kind its own data.sources entry")
    for file in {file.parent: file for file in ready if source.is_new and file.suffix != ".tokens"}.values():
        own = own_tokenizer(file, tokenizer.size)
        if own and not own.spec.items() <= tokenizer.spec.items():
            raise UserError(f"{file.parent} holds the tokens of its meta.pkl, and not this model's; give text")
    paths, origins = (ready, []) if ready else cached_tokens(files, source, tokenizer)
    opened = [open_token_file(path, tokenizer, source.how.token_dtype) for path in paths]
    seen, skipped, firsts = zip(*(file.rows for file in opened), strict=True)
    reader = Reader(seen=sum(seen), skipped=sum(skipped), first_skipped=next(filter(None, firsts), ""))
    if not (opened := [file for file in opened if file.length]):
        raise UserError(f"{files[0]} holds no text; give some. {reader.first_skipped}".removesuffix(". "))
    reader.report()
    return Stream(opened, tokenizer.size, origins or [file.origin for file in opened])


def cached_tokens(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> tuple[list[Path], list[str]]:
    """A token file for each, and one origin for all."""

    def origin(hashes: list, files: list[Path]) -> str:
        return digest(FORMAT, digest(hashes), tokenizer.fingerprint, source.reading(files))

    hashes = file_hashes(files, source.cache)
    names = [f"{origin([hashed], [file])}.tokens" for hashed, file in zip(hashes, files, strict=True)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        paths = cached_each(files, names, source.cache, partial(tokenize, source, tokenizer, pool), "tokenizing")
    return paths, [origin(hashes, files)]


def jobs(file: Path, reader: Reader, field: str) -> Iterator[Job]:
    job: Job = []
    size = 0
    for where, text in reader.documents(file, field):
        job.append((where, text))
        size += len(text or "")
        if size >= PIECE // 2 and text is not None:  # so that no job starts a document unannounced
            yield job
            job, size = [], 0
    yield job


def encode(job: Job, first: bool, tokenizer: Tokenizer, dtype: str) -> np.ndarray:
    parts: list = [tokenizer.start_ids if first else []]
    at_start = first  # of a document
    for where, text in job:
        try:
            if text is None:
                parts.append([tokenizer.end_id, *tokenizer.start_ids])
            else:
                parts.append(tokenizer.encode(text) if at_start else tokenizer.encode_rest(text))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        at_start = text is None
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(jobs: Iterator[Job], tokenizer: Tokenizer, dtype: str, pool: ThreadPoolExecutor) -> Iterator[np.ndarray]:
    """In order, on every core, with a few jobs in memory."""
    pending: deque = deque()
    for number, job in enumerate(jobs):
        pending.append(pool.submit(encode, job, number == 0, tokenizer, dtype))
        if len(pending) > 2 * usable_cores():
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def tokenize(source: DataSource, tokenizer: Tokenizer, pool: ThreadPoolExecutor, file: Path, to: Path) -> None:
    reader, width = source.reader(), 2 if tokenizer.size <= 1 << 16 else 4
    with to.open("wb") as out, progress(desc=file.name, unit=" tokens") as bar:
        out.seek(HEADER)
        for ids in encoded(jobs(file, reader, source.how.text_field), tokenizer, f"<u{width}", pool):
            out.write(ids.data)
            bar.update(len(ids))
        count = (out.tell() - HEADER) // width - len(tokenizer.start_ids)  # no document follows the last
        header = {
            "format": FORMAT,
            "dtype": f"<u{width}",
            "tokens": count,
            "tokenizer": tokenizer.fingerprint,
            "origin": to.name.split(".")[1],  # of .ORIGIN.tokens.*.tmp
            "rows": reader.seen,
            "skipped": reader.skipped,
            "first_skipped": reader.first_skipped.encode("ascii", "replace").decode()[:400],
        }
        out.truncate(HEADER + count * width)
        out.seek(0)
        out.write((MAGIC + json.dumps(header).encode()).ljust(HEADER))
