"""Token files that name no tokenizer: .npy arrays, and .bin files, which do not even say how wide their ids are."""

from pathlib import Path

import numpy as np

from data.formats import COMPRESSIONS, first_bytes, matching, open_array, refuse_unsupported
from utils import UserError

LARGEST_VOCABULARY = 1 << 20
SAMPLE_BYTES = 1 << 15
ENOUGH = 8  # different ids, for empty upper halves to be no accident
Layout = tuple[int, str, int]  # where the ids start, their type, and how many there are


def sample(path: Path) -> bytes:
    """Its middle, from a multiple of 8 bytes."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - SAMPLE_BYTES) // 16 * 8)
        return file.read(SAMPLE_BYTES)


def looks_like_bytes(data: bytes) -> bool:
    """Whether even and odd bytes are drawn alike from a small alphabet. The two halves of wider ids never are."""
    values = np.frombuffer(data, np.uint8)
    even, odd = (np.bincount(values[start::2], minlength=256) / len(values) for start in (0, 1))
    return 1 < int(np.count_nonzero(even + odd)) < 200 and float(np.abs(even - odd).sum()) < 0.1


def id_width(path: Path, data: bytes, vocab_size: int) -> int:
    """Ids of 4 or 8 bytes show in upper halves that are all but empty. Where that proves nothing, the user is asked."""
    halves = np.frombuffer(data, "<u2", len(data) // 2)
    for width in (8, 4):
        ids = np.frombuffer(data, f"<u{width}", len(data) // width)  # the file may be cut short
        if not 0 < ids.max(initial=0) < max(vocab_size, LARGEST_VOCABULARY):
            continue
        is_clear = len(np.unique(ids)) >= ENOUGH or len(ids) >= 256
        if is_clear and (ids.max() < vocab_size or halves[::2].max() >= 256):
            return width
        if ids.max() < vocab_size and not len(data) % width:
            raise UserError(f"{path} may hold uint16 ids or wider; set data.token_dtype to uint16, uint32 or int64")
    if len(data) >= 1000 and looks_like_bytes(data):
        raise UserError(
            f"{path} may hold uint8 ids, or text; set data.token_dtype=uint8 or uint16, or data.format=text"
        )
    return 2


def bin_layout(path: Path, asked: str, vocab_size: int) -> Layout:
    if asked == "auto":  # naming the type is the way out for ids that happen to start as another kind of file does
        refuse_unsupported(path, first_bytes(path))
        if matching(first_bytes(path), COMPRESSIONS):
            raise UserError(f"{path} is compressed, and token files are read in place; unpack it")
    width = id_width(path, sample(path), vocab_size) if asked == "auto" else np.dtype(asked).itemsize
    return 0, f"<u{width}", path.stat().st_size // width  # unsigned, so that a negative id is out of range


def npy_layout(path: Path) -> Layout:
    """An array of several dimensions is read row after row."""
    array = open_array(path)
    if array.dtype.kind not in "iu":
        raise UserError(f"{path} is a NumPy array of {array.dtype}, neither token ids nor strings; leave it out")
    if np.isfortran(array):
        raise UserError(f"{path} is stored column by column; save numpy.ascontiguousarray of it")
    return array.offset, array.dtype.str.replace("i", "u"), array.size
