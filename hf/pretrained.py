"""Opening a Hugging Face model folder, with its weights under model.py's names."""

import re
from collections.abc import Container
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from data.hub import read_config
from engine.build import blank_model
from engine.source import TrainedModel
from errors import name_list
from hf.configs import Unsupported, read_architecture
from resume import Weights, read_tensors
from trainer_config import Architecture
from utils import UserError, require, warn

GPT2_NAMES = {
    "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f", "layers": "h",
    "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn": "attn",
    "q_proj": "c_attn", "k_proj": "c_attn", "v_proj": "c_attn", "o_proj": "c_proj",
    "up_proj": "c_fc", "down_proj": "c_proj",
}  # fmt: skip
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "block_sparse_moe"}
STANDARD_WEIGHT = re.compile(
    r"(embed_tokens|embed_positions|norm|lm_head|score|layers\.\d+\.(input_layernorm|post_attention_layernorm"
    r"|self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.(gate|(experts\.\d+\.)?(gate|up|down)_proj)))\.(weight|bias)"
)
NO_WEIGHT = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)|lm_head\.weight")  # or a tied copy


def renamed(name: str, parts: dict[str, str]) -> str:
    return ".".join(parts.get(part, part) for part in name.split("."))


def without_prefix(key: str) -> str:
    """Also with the parts of a LLaVA under our names."""
    name = re.sub(r"^(model\.|transformer\.)?(language_model\.)?", "", key)
    return name.replace("vision_tower.", "vision.encoder.").replace("multi_modal_projector.", "vision.")


def their_name(name: str, names: Container[str]) -> str | None:
    """Which of `names` holds our weight `name`. transformers 5 stacks a block's experts in two tensors."""
    stacked = re.sub(r"experts\.\d+\.(gate|up)_proj\.weight", "experts.gate_up_proj", name)
    stacked = re.sub(r"experts\.\d+\.down_proj\.weight", "experts.down_proj", stacked)
    spellings = (name, renamed(name, GPT2_NAMES), renamed(name, MIXTRAL_NAMES), stacked)
    return next((spelling for spelling in spellings if spelling in names), None)


def our_part(name: str, theirs: str, tensor: Tensor) -> Tensor:
    """Our weight `name`, as a view of the tensor that they call `theirs`. Export writes through it."""
    if theirs.startswith("h."):  # GPT-2 has q, k and v side by side, and its matrices transposed
        if fused := re.search(r"\.([qkv])_proj", name):
            tensor = tensor.chunk(3, -1)["qkv".index(fused[1])]
        return tensor.T if name.endswith("_proj.weight") else tensor
    if theirs.endswith("_proj") and (expert := re.search(r"experts\.(\d+)\.(\w+)_proj", name)):
        tensor = tensor[int(expert[1])]
        return tensor if expert[2] == "down" else tensor.chunk(2)[("gate", "up").index(expert[2])]
    return tensor


def folder_tensors(folder: Path) -> Weights:
    """The folder may hold them in one file or in shards."""
    index = folder / "model.safetensors.index.json"
    files = set(read_config(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    if missing := [file for file in files if not (folder / file).exists()]:
        raise UserError(f"{folder} lacks {missing[0]}; trainlet reads safetensors, which save_pretrained writes")
    return read_tensors(folder / file for file in files)


def copies(model: torch.nn.Module) -> Weights:
    """Each read gives a copy, as a policy and its reference may both read a weight."""
    return {name: tensor.clone for name, tensor in model.state_dict().items()}


def read_weights(tensors: Weights, arch: Architecture, folder: Path) -> Weights:
    """Readers under model.py's names. A weight that an edit there has added is left out."""
    stored = {without_prefix(key): read for key, read in tensors.items()}

    def read(name: str, theirs: str) -> Tensor:
        return our_part(name, theirs, stored[theirs]())

    if (folder / "modeling_trainlet.py").exists():  # an export that carries its model.py
        return stored
    weights: Weights = {}
    used = set()
    for name, blank in blank_model(arch).state_dict().items():
        if theirs := their_name(name, stored):
            weights[name] = partial(read, name, theirs)
            used.add(theirs)
        elif STANDARD_WEIGHT.fullmatch(name):
            if not name.endswith("bias"):
                raise UserError(f"{folder} has no weight for {name}; its files do not match its config.json")
            weights[name] = partial(torch.zeros, blank.shape)
    if unused := [name for name in stored if name not in used and not NO_WEIGHT.fullmatch(name)]:
        warn(f"model.py has no place for these weights of {folder}: {name_list(unused)}")
    return weights


def open_pretrained(name: str, folder: Path) -> TrainedModel:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} holds neither run.json nor config.json; name a run folder or a model folder")
    config = read_config(folder / "config.json")
    if config.get("quantization_config"):
        raise UserError(f"{name} is stored quantised; name the model that it was made from, and set quantize=4bit")
    try:
        arch = read_architecture(config, folder)
    except Unsupported as lack:
        arch = require("hf.transformers_source:describe_folder")(name, folder, str(config.get("model_type")), str(lack))
    tensors = folder_tensors(folder)
    if "trainlet_vision" in config:  # transformers stores an encoder's weights under other names than it gives them
        tensors = copies(require("hf.transformers_source:load_whole")(folder, "AutoModelForImageTextToText"))
    read = require("hf.transformers_source:family_weights") if arch.transformers else read_weights
    weights = read(tensors, arch, folder)
    dtype = config.get("dtype") or config.get("torch_dtype")  # in which transformers loads it
    if dtype not in ("bfloat16", "float16"):
        dtype = "float32"
    return TrainedModel(name, folder, arch, weights, weights, dtype=dtype)
