"""Tokenizers behind one interface. Each is described by a `spec`, which a run keeps as vocabulary.json."""

import base64
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from data.chars import END, Chars
from data.files import cached, explaining
from data.hub import adapter_base, hub_folder, is_peft_folder
from data.hub_tokenizer import has_tokenizer, hub_spec
from utils import UserError, digest, read_json, require

IMAGE = "<image>"
GPT2_MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
GPT2_SIZE = 50257
LARGE = 2**14  # ids, from which the head is much of a step
LONGEST_RUN = 1 << 17  # of white space, that tiktoken is given at once
MARKS_START = re.compile(r'"Prepend"|"prepend_scheme": "(first|always)"|"add_prefix_space": true')
NO_EFFECT_ON_IDS = ("chat_template", "generation_config", "sentencepiece")  # keys of a spec
# A byte-level BPE writes each byte as a letter: its own if that can be printed, and else one from 256 on.
UNPRINTABLE = dict(enumerate((byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()), 256))
Spec = dict


class Letters(Chars):
    """Characters or bytes, with the parts that the other kinds have."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.specials, self.piece = {END: self.end_id}, self.pieces.__getitem__


class Tiktoken:
    """A byte-pair encoding that tiktoken runs."""

    def __init__(self, spec: Spec) -> None:
        self.ranks = {base64.b64decode(token): rank for token, rank in spec["ranks"].items()}
        self.pieces, self.specials = {rank: token for token, rank in self.ranks.items()}, spec["specials"]
        self.core = require("tiktoken").Encoding(
            "", pat_str=spec["pattern"], mergeable_ranks=self.ranks, special_tokens=self.specials
        )
        self.size = self.core.n_vocab

    def encode(self, text: str) -> np.ndarray:
        try:
            return self.core.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # its pattern gives up on about a million spaces in a row
            cuts = [at for run in re.finditer(r"\s{999,}", text) for at in range(*run.span(), LONGEST_RUN)[1:]]
            if not cuts:
                raise
            return np.concatenate([self.encode(text[a:b]) for a, b in itertools.pairwise([0, *cuts, len(text)])])

    def piece(self, token: int) -> bytes:
        return self.pieces.get(token, b"")


class HuggingFace:
    """Any tokenizer.json, run by the tokenizers library."""

    def __init__(self, spec: Spec) -> None:
        self.saved, self.variant = spec["tokenizer"], lru_cache(self.make_core)
        self.core = self.variant(False, ())
        self.size = max(self.core.get_vocab().values()) + 1
        self.specials = {
            token.content: id for id, token in self.core.get_added_tokens_decoder().items() if token.special
        }
        self.byte_level = "ByteLevel" in json.dumps(self.saved.get("decoder"))
        steps = json.dumps([self.saved.get(step) for step in ("normalizer", "pre_tokenizer")])
        self.marks_start = bool(MARKS_START.search(steps))

    def make_core(self, specials: bool, added: tuple) -> Any:
        library = require("tokenizers")
        core = library.Tokenizer.from_str(json.dumps(self.saved))
        core.no_padding()
        core.no_truncation()
        core.encode_special_tokens = not specials  # that is: encode their names as ordinary text
        core.add_tokens([library.AddedToken(name, normalized=False) for name in added])
        return core

    def encode(self, text: str, specials: bool = False, added: tuple = ()) -> np.ndarray:
        """In one piece, as what it makes of a text may depend on the token before."""
        core = self.variant(specials, added)
        with explaining("the tokenizer has no token for a part of this text", "leave that out"):
            ids = np.array(core.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
        theirs = ids.copy()
        for index, name in enumerate(added):  # it numbers them otherwise if its vocabulary has gaps, or has them
            ids[theirs == core.token_to_id(name)] = self.size + index
        return ids

    def is_one_piece(self, text: str) -> bool:
        return self.marks_start and self.core.token_to_id(text) is not None

    def join(self, names: list[str]) -> str:
        return self.core.decoder.decode(names) if self.core.decoder else " ".join(names)

    def piece(self, token: int) -> bytes:
        """What it adds in the middle of a text, where it may bring a space that it does not have at the start."""
        name = self.core.id_to_token(token) or ""
        if self.byte_level:
            return name.translate(UNPRINTABLE).encode("latin-1", "replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return self.join([name, name]).removeprefix(self.join([name])).encode()


KINDS: dict = {"char": Letters, "byte": Letters, "tiktoken": Tiktoken, "huggingface": HuggingFace}


class Tokenizer:
    """Text to ids and back: one of those kinds, with its end token, added tokens and chat template."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.base = spec, KINDS[spec["kind"]](spec)
        self.end_token: str = spec.get("end", END)
        self.specials: dict[str, int] = self.base.specials
        self.end_id = self.specials[self.end_token]
        self.start_ids: list[int] = spec.get("start_ids", [])  # what the model expects before a document

    @property
    def size(self) -> int:
        return self.base.size + len(self.added)

    @property
    def padded_size(self) -> int:
        """The rows of a new model's head. A GPU multiplies by 50,304 of them much faster than by 50,257."""
        return self.size if self.size < LARGE else -(-self.size // 64) * 64

    @property
    def added(self) -> dict[str, int]:
        return {token: self.base.size + index for index, token in enumerate(self.spec.get("added", []))}

    @property
    def named_tokens(self) -> dict[str, int]:
        """The special tokens, and others that stand outside the merges, such as Qwen's <think>."""
        listed = self.spec.get("tokenizer", {}).get("added_tokens", [])
        return {token["content"]: token["id"] for token in listed} | self.specials | self.added

    @property
    def end_ids(self) -> list[int]:
        """The end token, and those that the model's own generation config stops on."""
        theirs = self.spec.get("generation_config", {}).get("eos_token_id")
        return sorted({self.end_id, *(id for id in np.ravel(theirs).tolist() if id in range(self.size))})

    def add(self, tokens: list[str]) -> None:
        for token in tokens:
            try:
                known = token in self.named_tokens or len(self.base.encode(token)) == 1
                known = known or (isinstance(self.base, HuggingFace) and self.base.is_one_piece(token))
            except UserError:
                known = False
            self.spec["added"] = [*self.added] if known else [*self.added, token]
        vars(self).pop("fingerprint", None)

    def encode(self, text: str, specials: bool = False) -> np.ndarray:
        """Unless `specials`, the name of a special token is ordinary text."""
        if isinstance(self.base, HuggingFace):
            return self.base.encode(text, specials, tuple(self.added))
        named, encode = self.added, self.base.encode
        if specials:
            named |= self.specials
        if not named:
            return encode(text)
        parts = re.split("(" + "|".join(map(re.escape, sorted(named, key=len, reverse=True))) + ")", text)
        ids = [np.array([named[part]]) if index % 2 else encode(part) for index, part in enumerate(parts)]
        return np.concatenate(ids, dtype=np.int32, casting="unsafe")

    def encode_rest(self, text: str, specials: bool = False) -> np.ndarray:
        """For a text that goes on from another. SentencePiece would put a space before it, as before any start."""
        if isinstance(self.base, HuggingFace) and self.base.marks_start:
            before = "a" if text.startswith(" ") else "\n"  # some make one space of a new line and a space
            lead, ids = self.encode(before), self.encode(before + text, specials)
            if np.array_equal(ids[: len(lead)], lead):
                return ids[len(lead) :]
        return self.encode(text, specials)

    def prompt_ids(self, text: str) -> list[int]:
        """An empty prompt starts a new document. A model of characters may never have seen one, and gets a new line."""
        ids = self.start_ids + self.encode(text).tolist()
        if ids:
            return ids
        has_newline = self.spec["kind"] == "byte" or "\n" in self.spec.get("alphabet", "")
        return self.encode("\n").tolist() if has_newline else [self.end_id]

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        names = {id: name.encode() for name, id in self.named_tokens.items()}
        return [names.get(id) or self.base.piece(id) for id in ids]

    def decode(self, ids: Sequence[int]) -> str:
        """All at once, as a character may lie across tokens, and a token's spaces may depend on its neighbours."""
        if isinstance(self.base, HuggingFace) and not self.base.byte_level:
            added = {id: name for name, id in self.added.items()}
            return self.base.join([added.get(id) or self.base.core.id_to_token(id) or "" for id in ids])
        return b"".join(self.pieces(ids)).decode(errors="replace")

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """How much text each id stands for. Special tokens stand for none."""
        lengths = np.array([*map(len, self.pieces(range(self.size)))])
        lengths[[*self.specials.values()]] = 0
        return lengths

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that turn text into the same ids."""
        return digest({key: value for key, value in self.spec.items() if key not in NO_EFFECT_ON_IDS and value})

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both, however each is stored and whichever special tokens they use."""
        special = {*self.specials.values(), *other.specials.values()}
        ids = [id for id in range(self.size) if id not in special]
        return self.size == other.size and self.decode(ids) == other.decode(ids)

    def dumps(self) -> str:
        return json.dumps(self.spec)


def load_tokenizer(name: str, cache: Path) -> Tokenizer:
    """By the name of a tiktoken encoding, a Hub id, or a run's or a model's folder."""
    if name == "byte":
        return Tokenizer({"kind": "byte"})
    if Path(name).expanduser().is_dir() and name not in GPT2_MODELS or "/" in name:
        return read_tokenizer(hub_folder(name, weights=False))
    path = cached(cache / f"{name}.json", lambda to: to.write_text(json.dumps(tiktoken_spec(name))))
    return Tokenizer(read_json(path))


def tiktoken_spec(name: str) -> Spec:
    tiktoken = require("tiktoken")
    if name not in tiktoken.list_encoding_names():
        choices = ", ".join(tiktoken.list_encoding_names())
        raise UserError(f"data.tokenizer={name} is unknown; use char, byte, bpe, {choices}, a Hub id or a folder")
    if name in ("gpt2", "r50k_base"):  # from the Hub, which more networks can reach than tiktoken's own host
        folder = hub_folder("gpt2", weights=False)
        ranks = require("tiktoken.load").data_gym_to_mergeable_bpe_ranks(f"{folder}/merges.txt", f"{folder}/vocab.json")
        pattern, specials = require("tiktoken_ext.openai_public").r50k_pat_str, {END: len(ranks)}
    else:
        with explaining(f"tiktoken cannot download {name}", "try again with a network", OSError):
            encoding = tiktoken.get_encoding(name)
        ranks, pattern, specials = encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens
    encoded = {base64.b64encode(token).decode(): rank for token, rank in ranks.items()}
    return {"kind": "tiktoken", "pattern": pattern, "ranks": encoded, "specials": specials}


def read_tokenizer(folder: Path) -> Tokenizer:
    """A run's, or a model's."""
    if (folder / "vocabulary.json").exists():
        return Tokenizer(read_json(folder / "vocabulary.json"))
    if is_peft_folder(folder) and not has_tokenizer(folder):
        return read_tokenizer(hub_folder(adapter_base(folder), weights=False))
    return Tokenizer(hub_spec(folder))
