"""Hugging Face's model folders in our terms: their configs as an Architecture, and their weights under our names."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.settings import validate
from storage.tensors import Tensors, Weights
from trainer_config import Architecture
from utils import UserError, require

GPT2_NAMES = {
    "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f", "layers": "h",
    "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn": "attn",
    "q_proj": "c_attn", "k_proj": "c_attn", "v_proj": "c_attn", "o_proj": "c_proj",
    "up_proj": "c_fc", "down_proj": "c_proj",
}  # fmt: skip
LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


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
            return validate(Architecture, config["trainlet"])
        if kind not in ("gpt2", *LLAMA_FAMILY):
            raise UserError(f"{name} is a {kind} model; trainlet loads gpt2, {', '.join(LLAMA_FAMILY)}")
        odd = ["quantization_config", "scale_attn_by_inverse_layer_idx", "use_sliding_window"]
        odd = [key for key in odd if config.get(key)]
        for key, usual in (("activation_function", ("gelu_new", "gelu_pytorch_tanh")), ("hidden_act", ("silu",))):
            odd += [key] * (config.get(key, usual[0]) not in usual)
        odd += ["sliding_window"] * bool(kind == "mistral" and config.get("sliding_window"))
        if odd:
            raise UserError(f"{name} sets {odd[0]}={config[odd[0]]}, which trainlet lacks; choose another model")
        if kind == "gpt2":
            values = {key: config[key] for key in ("n_layer", "n_head", "n_embd")} | {
                "arch": "gpt2", "bias": True, "block_size": config["n_positions"], "n_hidden": config.get("n_inner"),
                "norm_eps": config["layer_norm_epsilon"], "tie_embeddings": config.get("tie_word_embeddings", True),
            }  # fmt: skip
        else:
            values = read_rope(config, name) | {
                "n_layer": config["num_hidden_layers"], "n_embd": config["hidden_size"],
                "n_head": config["num_attention_heads"], "n_kv_head": config.get("num_key_value_heads"),
                "head_dim": config.get("head_dim"), "n_hidden": config["intermediate_size"],
                "block_size": config["max_position_embeddings"], "norm_eps": config["rms_norm_eps"],
                "tie_embeddings": config.get("tie_word_embeddings", False),
                "bias": bool(config.get("attention_bias") or config.get("mlp_bias")),  # a missing bias starts at zero
                "qkv_bias": kind == "qwen2", "qk_norm": kind == "qwen3",
            }  # fmt: skip
        scores = "SequenceClassification" in str(config.get("architectures"))
        return validate(Architecture, values | {"vocab_size": config["vocab_size"], "reward_head": scores})
    except (json.JSONDecodeError, KeyError) as error:
        raise UserError(f"{folder / 'config.json'} is incomplete ({error}); save the model again") from None


def read_weights(folder: Path, arch: Architecture, names: list[str]) -> Weights:
    """Readers for the weights of these names. The folder may hold them in one file or in shards."""
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    if missing := [file for file in files if not (folder / file).exists()]:
        raise UserError(f"{folder} lacks {missing[0]}; trainlet reads safetensors, which save_pretrained writes")
    tensors = Tensors([folder / file for file in sorted(files)])
    stored = {re.sub(r"^(model|transformer)\.", "", key): key for key in tensors}

    def read_gpt2(name: str) -> Tensor:
        tensor = tensors[stored[gpt2_name(name)]]
        if fused := re.search(r"\.([qkv])_proj", name):
            tensor = tensor.chunk(3, -1)["qkv".index(fused[1])]
        return tensor.T if name.endswith("_proj.weight") else tensor  # GPT-2 stores its matrices transposed

    weights: Weights = {}
    for name in names:
        if name in stored:
            weights[name] = partial(tensors.__getitem__, stored[name])
        elif gpt2_name(name) in stored:
            weights[name] = partial(read_gpt2, name)
        elif not name.endswith("bias"):
            raise UserError(f"{folder} has no weight for {name}; its files do not match its config.json")
    return weights


def read_vision(folder: Path, name: str, image_size: int) -> tuple[dict[str, Any], Weights]:
    """An image encoder's description, for `Architecture.vision`, and its weights."""
    encoder = require("transformers").AutoModel.from_pretrained(folder)
    encoder = getattr(encoder, "vision_model", encoder) if hasattr(encoder.config, "vision_config") else encoder
    config = encoder.config.to_dict()
    if config["model_type"] not in ("dinov2", "vit", "clip_vision_model", "siglip_vision_model"):
        raise UserError(f"vision_encoder={name} is a {config['model_type']}; use a DINOv2, ViT, CLIP or SigLIP model")
    if config["model_type"] != "dinov2" and image_size != config["image_size"]:
        raise UserError(f"{name} takes one size of image; set image_size={config['image_size']}")
    if image_size % config["patch_size"]:
        raise UserError(f"image_size={image_size} must be a multiple of {name}'s patch size, {config['patch_size']}")
    processing = json.loads((folder / "preprocessor_config.json").read_bytes())
    config = json.loads(
        json.dumps(
            {key: value for key, value in config.items() if key not in ("_name_or_path", "id2label", "label2id")}
        )
    )
    description = {"config": config, "mean": processing["image_mean"], "std": processing["image_std"]}
    return description, {f"vision.encoder.{key}": tensor.detach for key, tensor in encoder.named_parameters()}
