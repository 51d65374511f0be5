"""Token files: making them from text, once, and reading ours, nanoGPT's and llm.c's through memory maps.

Ours is a 1,024-byte header, MAGIC and then JSON padded with spaces, followed by little-endian ids.
Every document is followed by the end token.
"""

import itertools
import json
import os
import pickletools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from data.files import TOKEN_SUFFIXES, DataSource, content_hash, digest
from data.readers import PIECE, Reader
from data.stream import Stream, TokenFile
from data.tokenizer import GPT2_SIZE, Spec, Tokenizer
from storage.atomic import write_atomically
from utils import UserError, say

FORMAT, MAGIC, HEADER = 1, b"trainlet tokens\n", 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that llm.c's header starts with
JOBS_PER_MARK = 64  # progress is put on disk after this many pieces

Job = list[tuple[str, str | None]]


def nanogpt_alphabet(meta: Path) -> Spec:
    """The characters in nanoGPT's meta.pkl, which numbers them in sorted order. The pickle is listed, never run."""
    chars = {
        value for _, value, _ in pickletools.genops(meta.read_bytes()) if isinstance(value, str) and len(value) == 1
    }
    return {"kind": "char", "alphabet": "".join(sorted(chars))}


def own_tokenizer(path: Path) -> Tokenizer | None:
    """The tokenizer that a token file came with: ours keep theirs beside them, and nanoGPT its characters."""
    beside = path.with_suffix(".json") if path.suffix == ".tokens" else path.with_name("meta.pkl")
    if not beside.exists():
        return None
    return Tokenizer(json.loads(beside.read_bytes()) if path.suffix == ".tokens" else nanogpt_alphabet(beside))


def open_token_file(path: Path, tokenizer: Tokenizer) -> TokenFile:
    with path.open("rb") as stream:
        head, stat = stream.read(HEADER), path.stat()
    offset, dtype, length, origin = 0, "<u2", stat.st_size // 2, ""  # nanoGPT's are bare
    if head.startswith(MAGIC) and len(head) == HEADER:
        header = json.loads(head[len(MAGIC) :])
        if header["format"] > FORMAT:
            raise UserError(f"{path} has format {header['format']}, from a newer trainlet; upgrade trainlet")
        if header["tokenizer"] != tokenizer.fingerprint:
            raise UserError(
                f"{path} was made with another tokenizer; give the text instead, or the .json that was beside it"
            )
        offset, dtype, length, origin = HEADER, header["dtype"], header["tokens"], header["origin"]
        Reader(skipped=header["skipped"], first_skipped=header["first_skipped"]).report()
    elif (magic := int.from_bytes(head[:4], "little")) in LLMC_TYPES:
        offset, dtype, length = HEADER, LLMC_TYPES[magic], int.from_bytes(head[8:12], "little")
        if dtype == "<u2" and tokenizer.base.size != GPT2_SIZE:
            raise UserError(f"{path} holds gpt2 tokens, and this run has another tokenizer; give text instead")
    elif len(head) == HEADER and (halves := np.frombuffer(head, "<u2"))[1::2].max() < 2 < halves.max():
        dtype, length = "<u4", stat.st_size // 4  # forks of nanoGPT with large vocabularies: each high half is 0 or 1
    if not offset and (own := own_tokenizer(path)) and own.spec["alphabet"] != tokenizer.spec.get("alphabet"):
        raise UserError(f"{path} holds the characters of its meta.pkl, not this model's tokens; give text instead")
    if (
        stat.st_size != offset + length * np.dtype(dtype).itemsize
        or not length
        or (path.suffix == ".tokens" and not offset)
    ):
        raise UserError(f"{path} is empty, cut short or no token file; delete it and make it again")
    return TokenFile(path, offset, dtype, length, stat.st_mtime_ns, origin)


def open_stream(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Stream:
    ready = [file.suffix in TOKEN_SUFFIXES for file in files]
    if any(ready) and not all(ready):
        raise UserError(
            f"{files[ready.index(True)]} is a token file among texts; make each kind its own data.sources entry"
        )
    paths = files if all(ready) else [cached_tokens(files, source, tokenizer)]
    stream = Stream([open_token_file(path, tokenizer) for path in paths])
    return stream.part(0, len(stream) - 1) if stream.files[-1].origin else stream  # our end token only separates


def cached_tokens(files: list[Path], source: DataSource, tokenizer: Tokenizer) -> Path:
    reading = (source.encoding, source.text_field, source.skip_bad_rows)
    path = source.cache / f"{digest(FORMAT, content_hash(files, source.cache), tokenizer.fingerprint, reading)}.tokens"
    if not path.exists():
        with FileLock(f"{path}.lock"):  # one rank works, and the others wait here
            if not path.exists():
                tokenize(files, source, tokenizer, path)
    return path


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
    parts: list[np.ndarray | list[int]] = [tokenizer.start_ids if first else []]
    for where, text in job:
        try:
            parts.append([tokenizer.end_id, *tokenizer.start_ids] if text is None else tokenizer.encode(text))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tokenize(files: list[Path], source: DataSource, tokenizer: Tokenizer, path: Path) -> None:
    """Encode on every core, with a few pieces in memory. After an interruption, go on from the last mark."""
    part, mark = path.with_suffix(".part"), path.with_suffix(".mark")
    done, count = json.loads(mark.read_bytes()) if mark.exists() and part.exists() else (0, 0)
    dtype, reader = "<u2" if tokenizer.size <= 1 << 16 else "<u4", Reader(source.encoding, source.skip_bad_rows)
    workers = usable_cores()
    if done:
        say(f"going on with {files[0]} after {count:,} tokens")
    pending: deque[Future[np.ndarray]] = deque()
    bar = tqdm(
        desc=f"tokenizing {files[0].name}",
        initial=count,
        unit=" tokens",
        unit_scale=True,
        delay=1,
        leave=False,
        disable=None,
    )
    with part.open("r+b" if done else "wb") as out, ThreadPoolExecutor(workers) as pool, bar:
        out.seek(HEADER + count * np.dtype(dtype).itemsize)
        for job in itertools.chain(itertools.islice(jobs(files, reader, source.text_field), done, None), [None]):
            if job is not None:
                pending.append(pool.submit(encode, job, done + len(pending) == 0, tokenizer, dtype))
            while len(pending) > (0 if job is None else 2 * workers):
                ids = pending.popleft().result()
                out.write(ids.data)
                done, count = done + 1, count + len(ids)
                bar.update(len(ids))
                if done % JOBS_PER_MARK == 0:
                    out.flush()
                    os.fsync(out.fileno())
                    write_atomically(mark, json.dumps([done, count]))
        count -= len(tokenizer.start_ids)  # no document follows the last
        if count <= 0:
            raise UserError(f"{files[0]} holds no text{f' ({reader.first_skipped})' * bool(reader.skipped)}; give some")
        header = {"format": FORMAT, "dtype": dtype, "tokens": count, "tokenizer": tokenizer.fingerprint}
        header |= {
            "origin": path.stem,
            "skipped": reader.skipped,
            "first_skipped": reader.first_skipped.encode("ascii", "replace").decode()[:400],
        }
        out.truncate(HEADER + count * np.dtype(dtype).itemsize)
        out.seek(0)
        out.write((MAGIC + json.dumps(header).encode()).ljust(HEADER))
        out.flush()
        os.fsync(out.fileno())
    write_atomically(path.with_suffix(".json"), tokenizer.dumps())
    part.replace(path)
    mark.unlink(missing_ok=True)
