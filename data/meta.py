"""nanoGPT's meta.pkl, which says what the ids of the token files beside it mean."""

import json
import pickle
from pathlib import Path
from statistics import median
from typing import Any

from data.bare_ids import LARGEST_VOCABULARY
from data.chars import END
from data.files import explaining
from trainer_config import check
from utils import require


class Placeholder(dict):
    """It stands for an object of any class, and keeps only its items."""

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __init__


class PlainValues(pickle.Unpickler):
    """Whatever function or class a pickle names, none is looked up or run. `scalar` is NumPy's, for an integer."""

    def find_class(self, module: str, name: str) -> Any:
        return (lambda _, data: int.from_bytes(data, "little")) if name == "scalar" else Placeholder


def read_meta(file: Path) -> tuple[list[str], bool]:
    """Each id's text, and whether the file names any. An id that it does not name is written as its number."""
    with explaining(f"{file} does not say what the ids mean", "save vocab_size in it, or stoi as a plain dict"):
        with file.open("rb") as stream:
            meta = PlainValues(stream).load()
        names = {id: text for text, id in meta.get("stoi", {}).items()} or meta.get("itos", {})
        names = names if isinstance(names, dict) else dict(enumerate(names))
        size = max(names) + 1 if names else meta["vocab_size"]
        check(0 < size <= LARGEST_VOCABULARY, f"it has {size:,} ids")
        return [str(names.get(id, f"<{id}>" if names else id)) for id in range(size)], bool(names)


def meta_spec(names: list[str]) -> dict:
    """The tokenizer of these characters, or whole words. A space among them means that they are written end to end."""
    if all(len(name) == 1 for name in names):
        return {"kind": "char", "alphabet": "".join(names)}
    library, ids = require("tokenizers"), {name: id for id, name in enumerate(names)}
    if " " in ids or (median(map(len, names)) == 1 and not names[0].isdecimal()):
        core = library.Tokenizer(library.models.BPE(ids, [], unk_token="<unk>"))
        core.decoder = library.decoders.Fuse()
        core.add_tokens([name for name in names if len(name) > 1])
    else:
        core = library.Tokenizer(library.models.WordLevel(ids, unk_token="<unk>"))
        core.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([END])
    return {"kind": "huggingface", "tokenizer": json.loads(core.to_str())}
