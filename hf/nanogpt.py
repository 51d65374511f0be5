"""nanoGPT's ckpt.pt as a model folder in the cache. It is read without running any code that it may hold."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.files import cache_folder, content_hash, digest
from data.tokenizer import GPT2_SIZE, Tokenizer, load_tokenizer
from data.tokens import nanogpt_alphabet
from hf.configs import GPT2_SWITCHES
from hf.pretrained import gpt2_name
from model import Model
from storage.atomic import cached
from storage.tensors import save_tensors
from trainer_config import Architecture
from utils import UserError, name_list


def find_ckpt(name: str) -> Path | None:
    """The file that `name` is, or the ckpt.pt of a folder that holds no other model."""
    path = Path(name).expanduser()
    if (path / "ckpt.pt").is_file() and not (path / "config.json").exists():
        return (path / "ckpt.pt").resolve()
    return path.resolve() if path.is_file() else None


def read_ckpt(file: Path) -> dict[str, Any]:
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, OSError):
        saved = None
    if not isinstance(saved, dict) or not {"model", "model_args"} <= saved.keys():
        raise UserError(f"{file} is no whole ckpt.pt of nanoGPT's; name one, a run, or a model's folder")
    return saved


def find_tokenizer(file: Path, saved: dict[str, Any]) -> Tokenizer:
    """GPT-2's, or the characters in the meta.pkl of the data set that it was trained on."""
    size = saved["model_args"]["vocab_size"]
    if GPT2_SIZE <= size < GPT2_SIZE + 128:
        return load_tokenizer("gpt2", cache_folder(None))
    in_checkout = Path("data", str(saved.get("config", {}).get("dataset", "DATASET")), "meta.pkl")
    for meta in (file.with_name("meta.pkl"), file.parent.parent / in_checkout, in_checkout):
        if meta.exists() and len((spec := nanogpt_alphabet(meta))["alphabet"]) == size:
            return Tokenizer(spec)
    raise UserError(f"{file} has {size} ids, and does not say which; copy its {in_checkout} beside it")


def our_weights(file: Path, theirs: dict[str, Tensor], arch: Architecture) -> dict[str, Tensor]:
    theirs = {name.removeprefix("_orig_mod.").removeprefix("transformer."): value for name, value in theirs.items()}
    shapes = {name: weight.shape for name, weight in Model(arch, blank=True).named_parameters()}
    weights = {}
    for name in (name for name in shapes if gpt2_name(name) in theirs):
        value, layer = theirs[gpt2_name(name)], name.split(".")[-2]
        fused = ("q_proj", "k_proj", "v_proj")
        part = value.chunk(3)[fused.index(layer)] if layer in fused else value
        weights[name] = part.clone(memory_format=torch.contiguous_format)
    misfits = {gpt2_name(name) for name in shapes if name not in weights or weights[name].shape != shapes[name]}
    misfits |= {name for name in theirs.keys() - set(map(gpt2_name, shapes)) if not name.endswith(".attn.bias")}
    if "lm_head.weight" in misfits and theirs["lm_head.weight"].equal(theirs["wte.weight"]):
        misfits.remove("lm_head.weight")
    if misfits:
        raise UserError(f"{file} and model.py differ in {name_list(misfits)}; only nanoGPT's unedited model loads")
    return weights


def converted(file: Path) -> Path:
    def convert(folder: Path) -> None:
        saved = read_ckpt(file)
        sizes = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size")
        if missing := [key for key in sizes if key not in saved["model_args"]]:
            raise UserError(f"{file} does not give its {missing[0]}; only nanoGPT's unedited model loads")
        values = GPT2_SWITCHES | {"mlp": "exact_gelu"} | {key: saved["model_args"][key] for key in sizes}
        arch = Architecture(**Architecture.as_stored(values))
        folder.mkdir()
        (folder / "vocabulary.json").write_text(find_tokenizer(file, saved).dumps())
        (folder / "config.json").write_text(json.dumps({"model_type": "trainlet", "trainlet": arch.model_dump()}))
        save_tensors(our_weights(file, saved["model"], arch), folder / "model.safetensors")

    cache = cache_folder(None)
    return cached(cache / f"{digest(content_hash([file], cache))}.nanogpt", convert)
