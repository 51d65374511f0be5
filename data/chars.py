"""The tokenizers of characters and of bytes. data/tokenizer.py adds the other kinds, and added tokens."""

from typing import Any

import numpy as np

from utils import UserError, digest

END = "<|endoftext|>"


class Chars:
    """One id for each character of `spec`'s alphabet, or without one for each byte of UTF-8; and the end token."""

    def __init__(self, spec: dict) -> None:
        self.spec, self.fingerprint, self.alphabet = spec, digest(spec), spec.get("alphabet", "")
        self.pieces = [char.encode() for char in self.alphabet] or [bytes([byte]) for byte in range(256)]
        self.end_id = len(self.pieces)
        self.size = self.padded_size = self.end_id + 1
        self.byte_lengths = np.array([*map(len, self.pieces), 0])  # how much text each id stands for
        self.pieces.append(END.encode())
        self.table = np.full(0x110000, -1, np.int32)
        self.table[list(map(ord, self.alphabet))] = range(len(self.alphabet))

    def encode(self, text: str) -> np.ndarray:
        if not self.alphabet:
            return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int32)
        ids = self.table[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]
        if -1 in ids:
            odd = text[ids.argmin()]
            raise UserError(f"the char tokenizer has no {odd!r}; remove it, or train with tokenizer=byte or add_tokens")
        return ids

    def decode(self, ids: Any) -> str:
        return b"".join(self.pieces[id] for id in ids).decode(errors="replace")
