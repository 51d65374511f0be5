"""nanoGPT's ckpt.pt as a model folder in the cache. It is read without running any code that it may hold."""

import json
import re
from functools import partial
from pathlib import Path

import torch

from data.files import cache_folder, cached, content_hash
from data.meta import meta_spec, read_meta
from data.tokenizer import GPT2_SIZE, Tokenizer, load_tokenizer
from data.tokens import PADDING
from errors import name_list
from hf.configs import GPT2_SWITCHES
from hf.pretrained import read_weights
from resume import as_stored, write_tensors
from trainer_config import Architecture
from utils import UserError

METAS = "data/*/meta.pkl"  # in a checkout of nanoGPT
MODEL_ARGS = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout")
NANOGPT_WEIGHT = re.compile(
    r"(wte|wpe|ln_f|lm_head|h\.\d+\.(ln_[12]|attn|(attn|mlp)\.c_(attn|fc|proj)))\.(weight|bias)"
)


def find_ckpt(name: str) -> Path | None:
    """The file that `name` is, or the ckpt.pt of a folder that holds no other model."""
    path = Path(name).expanduser().resolve()
    if path.is_dir() and not (path / "config.json").exists():
        path /= "ckpt.pt"
    return path if path.is_file() else None


def find_tokenizer(file: Path, saved: dict, size: int) -> Tokenizer:
    """GPT-2's, or that of the meta.pkl of the data set that it was trained on."""
    if GPT2_SIZE <= size < GPT2_SIZE + PADDING:
        return load_tokenizer("gpt2", cache_folder(None))
    in_checkout = Path("data", str(saved.get("config", {}).get("dataset", "DATASET")), "meta.pkl")
    for meta in (file.with_name("meta.pkl"), file.parent.parent / in_checkout, in_checkout):
        if meta.exists() and len(names := read_meta(meta)[0]) == size:
            return Tokenizer(meta_spec(names))
    raise UserError(f"{file} has {size} ids, and does not say which; copy its {in_checkout} beside it")


def convert(file: Path, folder: Path) -> None:
    """Its model is transformers' GPT-2, with the exact GELU and the matrices transposed."""
    try:
        saved, theirs = torch.load(file, map_location="cpu", weights_only=True, mmap=True), {}
        for name, value in saved["model"].items():
            theirs[re.sub(r"^(_orig_mod\.)?(transformer\.)?", "", name)] = value.t if ".c_" in name else value.detach
        values = {key: saved["model_args"][key] for key in MODEL_ARGS}
        values |= {"mlp": "exact_gelu", "tie_embeddings": theirs["lm_head.weight"]().equal(theirs["wte.weight"]())}
        arch = Architecture(**as_stored(GPT2_SWITCHES | values))
    except Exception:  # the file may hold anything
        raise UserError(f"{file} is no whole ckpt.pt of nanoGPT's; name one, a run, or a model's folder") from None
    if others := [name for name in theirs if not NANOGPT_WEIGHT.fullmatch(name)]:
        raise UserError(f"{file} and model.py differ in {name_list(others)}; only nanoGPT's unedited model loads")
    folder.mkdir()
    (folder / "vocabulary.json").write_text(find_tokenizer(file, saved, arch.vocab_size).dumps())
    (folder / "config.json").write_text(json.dumps({"model_type": "trainlet", "trainlet": arch.model_dump()}))
    write_tensors(read_weights(theirs, arch, file), folder / "model.safetensors")


def converted(file: Path) -> Path:
    """Its name also covers each meta.pkl that its tokenizer may come from."""
    cache = cache_folder(None)
    metas = [*file.parent.glob("meta.pkl"), *file.parent.parent.glob(METAS), *Path().glob(METAS)]
    return cached(cache / f"{content_hash([file, *metas], cache)}.ckpt", partial(convert, file))
