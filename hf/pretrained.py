"""Hugging Face's model folders in our terms: their configs as an Architecture, and their weights under our names."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from model import Model
from storage.tensors import Tensors, Weights
from storage.trained import TrainedModel
from trainer_config import Architecture
from utils import UserError, name_list, warn

GPT2_NAMES = {
    "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f", "layers": "h",
    "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn": "attn",
    "q_proj": "c_attn", "k_proj": "c_attn", "v_proj": "c_attn", "o_proj": "c_proj",
    "up_proj": "c_fc", "down_proj": "c_proj",
}  # fmt: skip
LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
# Every switch is spelt out, so that an edit to a preset or a default does not change what these models are.
NO_EXTRAS = {"zero_init": False, "token_shift": False, "ngram": 1, "n_expert": 0, "qk_norm": False, "qkv_bias": False}
GPT2_SWITCHES = NO_EXTRAS | {"arch": "gpt2", "norm": "layer", "positions": "learned", "mlp": "gelu", "bias": True}
LLAMA_SWITCHES = NO_EXTRAS | {"arch": "llama", "norm": "rms", "positions": "rope", "mlp": "swiglu"}
STANDARD_WEIGHT = re.compile(
    r"(embed_tokens|embed_positions|norm|lm_head|score|layers\.\d+\.(input_layernorm|post_attention_layernorm"
    r"|self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.(gate|up|down)_proj))\.(weight|bias)"
)
NO_WEIGHT = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)|lm_head\.weight")  # or a tied copy


def gpt2_name(name: str) -> str:
    return ".".join(GPT2_NAMES.get(part, part) for part in name.split("."))


def read_rope(config: dict[str, Any], name: str) -> dict[str, Any]:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)} | (
        config.get("rope_parameters") or config.get("rope_scaling") or {}
    )
    kind, context = rope.get("rope_type", rope.get("type", "default")), config["max_position_embeddings"]
    usual = {
        "beta_fast": 32,
        "beta_slow": 1,
        "partial_rotary_factor": 1,
        "truncate": True,
        "attention_factor": None,
        "mscale": None,
    }
    if kind not in ("default", "linear", "dynamic", "yarn", "llama3") or any(
        rope.get(k, v) != v for k, v in usual.items()
    ):
        raise UserError(f"{name} uses rotary positions that trainlet lacks ({rope}); choose another model")
    scaling = {key: rope[key] for key in ("factor", "low_freq_factor", "high_freq_factor") if key in rope}
    scaling |= {"type": kind, "original_length": rope.get("original_max_position_embeddings", context)}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": None if kind == "default" else scaling}


def read_architecture(folder: Path, name: str) -> Architecture:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        kind = config.get("model_type")
        if kind == "trainlet":
            return Architecture(**Architecture.as_stored(config["trainlet"]))
        if kind not in ("gpt2", *LLAMA_FAMILY):
            raise UserError(f"{name} is a {kind} model; trainlet loads gpt2, {', '.join(LLAMA_FAMILY)}")
        odd = ["quantization_config", "scale_attn_by_inverse_layer_idx", "use_sliding_window"]
        odd = [key for key in odd if config.get(key)]
        gelus = ("gelu_new", "gelu_pytorch_tanh", "gelu")
        for key, usual in (("activation_function", gelus), ("hidden_act", ("silu",))):
            odd += [key] * (config.get(key, usual[0]) not in usual)
        odd += ["sliding_window"] * bool(kind == "mistral" and config.get("sliding_window"))
        if odd:
            raise UserError(f"{name} sets {odd[0]}={config[odd[0]]}, which trainlet lacks; choose another model")
        if kind == "gpt2":
            values = GPT2_SWITCHES | {
                "n_layer": config["n_layer"], "n_head": config["n_head"], "n_embd": config["n_embd"],
                "block_size": config["n_positions"], "n_hidden": config.get("n_inner"),
                "norm_eps": config["layer_norm_epsilon"], "tie_embeddings": config.get("tie_word_embeddings", True),
                "mlp": "exact_gelu" if config.get("activation_function") == "gelu" else "gelu",
            }  # fmt: skip
        else:
            values = LLAMA_SWITCHES | read_rope(config, name) | {
                "n_layer": config["num_hidden_layers"], "n_embd": config["hidden_size"],
                "n_head": config["num_attention_heads"], "n_kv_head": config.get("num_key_value_heads"),
                "head_dim": config.get("head_dim"), "n_hidden": config["intermediate_size"],
                "block_size": config["max_position_embeddings"], "norm_eps": config["rms_norm_eps"],
                "tie_embeddings": config.get("tie_word_embeddings", False),
                "bias": bool(config.get("attention_bias") or config.get("mlp_bias")),  # a missing bias is zero
                "qkv_bias": kind == "qwen2", "qk_norm": kind == "qwen3",
            }  # fmt: skip
        scores = "SequenceClassification" in str(config.get("architectures"))
        values |= {"vocab_size": config["vocab_size"], "reward_head": scores}
        return Architecture(**Architecture.as_stored(values))
    except ValidationError as failure:
        error = failure.errors()[-1]
        problem = " ".join([*map(str, error["loc"]), error["msg"]])
        raise UserError(f"{folder / 'config.json'} is no model that trainlet can build ({problem})") from None
    except (json.JSONDecodeError, KeyError) as error:
        raise UserError(f"{folder / 'config.json'} is incomplete ({error}); save the model again") from None


def stored_tensors(folder: Path) -> Tensors:
    """The folder may hold them in one file or in shards."""
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    if missing := [file for file in files if not (folder / file).exists()]:
        raise UserError(f"{folder} lacks {missing[0]}; trainlet reads safetensors, which save_pretrained writes")
    return Tensors([folder / file for file in sorted(files)])


def read_weights(folder: Path, arch: Architecture) -> Weights:
    """Readers for what the folder holds, under model.py's names. A weight that an edit there has added is left out."""
    tensors = stored_tensors(folder)
    stored = {re.sub(r"^(model|transformer)\.", "", key): key for key in tensors}
    if (folder / "modeling_trainlet.py").exists():  # our own export
        return {name: partial(tensors.__getitem__, key) for name, key in stored.items()}

    def read_gpt2(name: str) -> Tensor:
        tensor = tensors[stored[gpt2_name(name)]]
        if fused := re.search(r"\.([qkv])_proj", name):
            tensor = tensor.chunk(3, -1)["qkv".index(fused[1])]
        return tensor.T if name.endswith("_proj.weight") else tensor  # GPT-2 stores its matrices transposed

    weights: Weights = {}
    for name, blank in Model(arch, blank=True).state_dict().items():
        if name in stored:
            weights[name] = partial(tensors.__getitem__, stored[name])
        elif gpt2_name(name) in stored:
            weights[name] = partial(read_gpt2, name)
        elif STANDARD_WEIGHT.fullmatch(name):
            if not name.endswith("bias"):
                raise UserError(f"{folder} has no weight for {name}; its files do not match its config.json")
            weights[name] = partial(torch.zeros, blank.shape)
    used = {*weights, *map(gpt2_name, weights)}
    if unused := [name for name in stored if name not in used and not NO_WEIGHT.fullmatch(name)]:
        warn(f"model.py has no place for these weights of {folder}: {name_list(unused)}")
    return weights


def open_pretrained(name: str, folder: Path) -> TrainedModel:
    if not (folder / "config.json").exists():
        raise UserError(f"{name} holds neither run.json nor config.json; name a run folder or a model folder")
    arch = read_architecture(folder, name)
    weights = read_weights(folder, arch)
    return TrainedModel(name, folder, arch, weights, weights)
