"""Token files: making them from text, once, and reading ours, nanoGPT's and llm.c's through memory maps.

Ours is a 1,024-byte header, MAGIC and then JSON padded with spaces, followed by little-endian ids.
Every document is followed by the end token.
"""

import itertools
import json
import os
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from checkpoint import fingerprint
from data.bare_ids import bin_layout, npy_layout
from data.files import content_hash, progress
from data.formats import format_of
from data.meta import meta_spec, read_meta
from data.readers import PIECE, Reader
from data.sources import DataSource
from data.stream import Stream, TokenFile
from data.tokenizer import GPT2_SIZE, Tokenizer
from utils import UserError, digest, locked, read_json, sync_to_disk, write_atomically, writing

FORMAT, MAGIC, HEADER = 1, b"trainlet tokens\n", 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that llm.c's header starts with
PADDING = 128  # ids by which a vocabulary may have been rounded up
JOBS_PER_MARK = 64  # progress is put on disk after this many pieces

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
    offset, dtype, length, origin = 0, "<u2", 0, ""
    if head.startswith(MAGIC) and len(head) == HEADER:
        header = json.loads(head[len(MAGIC) :])
        if header["format"] > FORMAT:
            raise UserError(f"{path} has format {header['format']}, from a newer trainlet; upgrade trainlet")
        if header["tokenizer"] != tokenizer.fingerprint:
            raise UserError(
                f"{path} was made with another tokenizer; give the text instead, or the .json that was beside it"
            )
        offset, dtype, length, origin = HEADER, header["dtype"], header["tokens"], header["origin"]
        Reader(skipped=header["skipped"], first_skipped=header["first_skipped"], seen=header.get("rows", 0)).report()
    elif (magic := int.from_bytes(head[:4], "little")) in LLMC_TYPES:
        offset, dtype, length = HEADER, LLMC_TYPES[magic], int.from_bytes(head[8:12], "little")
        if dtype == "<u2" and tokenizer.base.size != GPT2_SIZE:
            raise UserError(f"{path} holds gpt2 tokens, and this run has another tokenizer; give text instead")
    elif path.suffix != ".tokens":
        is_array = head.startswith(b"\x93NUMPY")
        offset, dtype, length = npy_layout(path) if is_array else bin_layout(path, asked, tokenizer.size)
    if not length or stat.st_size != offset + length * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is empty, cut short or no token file; delete it and make it again")
    return TokenFile(path, offset, dtype, length, stat.st_mtime_ns, origin)


def open_stream(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Stream:
    ready = [file for file in files if format_of(file, source.format) == "tokens"]
    if ready and len(ready) < len(files):
        raise UserError(f"{ready[0]} is a token file among texts; make each kind its own data.sources entry")
    for file in {file.parent: file for file in ready if source.is_new and file.suffix != ".tokens"}.values():
        own = own_tokenizer(file, tokenizer.size)
        if own and not own.spec.items() <= tokenizer.spec.items():
            raise UserError(f"{file.parent} holds the tokens of its meta.pkl, and not this model's; give text")
    paths = ready or [cached_tokens(files, source, tokenizer)]
    return Stream([open_token_file(path, tokenizer, source.how.token_dtype) for path in paths], tokenizer.size)


def cached_tokens(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Path:
    name = digest(FORMAT, content_hash(files, source.cache), tokenizer.fingerprint, source.reading(files))
    path = source.cache / f"{name}.tokens"
    if not path.exists():
        with locked(path.with_suffix(".tokens.lock")), writing(path):  # one rank works, and the others wait here
            if not path.exists():
                tokenize(files, source, tokenizer, path)
    return path


def progress_so_far(part: Path, mark: Path) -> list[int]:
    """The jobs done, and the size and CRC-32 of `part` after them. A mark counts only if `part` holds just that."""
    with suppress(FileNotFoundError, ValueError):
        piece, done, size, crc = read_json(mark)
        os.truncate(part, size)
        if piece == PIECE and fingerprint(part) == [size, crc]:
            return [done, size, crc]
    part.write_bytes(bytes(HEADER))
    return [0, *fingerprint(part)]


def jobs(files: list[Path], reader: Reader, field: str) -> Iterator[Job]:
    job: Job = []
    size = 0
    for file in files:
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


def encoded(jobs: Iterator[tuple[int, Job]], tokenizer: Tokenizer, dtype: str) -> Iterator[np.ndarray]:
    """In order, on every core, with a few jobs in memory."""
    pending: deque = deque()
    with ThreadPoolExecutor(usable_cores()) as pool:
        for number, job in jobs:
            pending.append(pool.submit(encode, job, number == 0, tokenizer, dtype))
            if len(pending) > 2 * usable_cores():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def tokenize(files: list[Path], source: DataSource, tokenizer: Tokenizer, path: Path) -> None:
    """After an interruption, it goes on from the last mark."""
    part, mark, reader = path.with_suffix(".part"), path.with_suffix(".mark"), source.reader()
    width = 2 if tokenizer.size <= 1 << 16 else 4
    done, size, crc = progress_so_far(part, mark)
    left = itertools.islice(enumerate(jobs(files, reader, source.how.text_field)), done, None)
    with part.open("r+b") as out, progress(desc=f"tokenizing {files[0].name}", unit=" tokens") as bar:
        out.seek(size)
        for number, ids in enumerate(encoded(left, tokenizer, f"<u{width}"), done + 1):
            out.write(ids.data)
            crc = zlib.crc32(ids.data, crc)
            bar.update(len(ids))
            if number % JOBS_PER_MARK == 0:
                out.flush()
                write_atomically(mark, json.dumps([PIECE, number, out.tell(), crc]))
        count = (out.tell() - HEADER) // width - len(tokenizer.start_ids)  # no document follows the last
        if count <= 0:
            raise UserError(f"{files[0]} holds no text; give some. {reader.first_skipped}".removesuffix(". "))
        header = {
            "format": FORMAT,
            "dtype": f"<u{width}",
            "tokens": count,
            "tokenizer": tokenizer.fingerprint,
            "origin": path.stem,
            "rows": reader.seen,
            "skipped": reader.skipped,
            "first_skipped": reader.first_skipped.encode("ascii", "replace").decode()[:400],
        }
        out.truncate(HEADER + count * width)
        out.seek(0)
        out.write((MAGIC + json.dumps(header).encode()).ljust(HEADER))
    sync_to_disk(part)
    write_atomically(path.with_suffix(".json"), tokenizer.dumps())
    part.replace(path)
    mark.unlink(missing_ok=True)
