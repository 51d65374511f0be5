"""A model as a GGUF file for llama.cpp, whose own converter takes only the BPEs that are on its list."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from data.tokenizer import Tokenizer
from hf.stock import stock_type
from trainer_config import Architecture
from utils import UserError, require

KINDS = {"gpt2": "gpt2", "llama": "llama", "mixtral": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
USE_CONVERTER = "export without gguf=true, and run llama.cpp's convert_hf_to_gguf.py on the folder"


def check_gguf(arch: Architecture, tokenizer: Tokenizer, converted: Any) -> None:
    """Before any weight is read."""
    require("gguf")
    kind = stock_type(arch, tokenizer)
    if not arch.transformers and (kind is None or arch.reward_head or arch.vision):
        raise UserError("gguf=true needs a language model of arch=llama or gpt2, as llama.cpp cannot run model.py")
    if tokenizer.spec["kind"] in ("char", "byte"):
        raise UserError(f"llama.cpp has no {tokenizer.spec['kind']} tokenizer; train with tokenizer=bpe")
    core = json.loads(converted.backend_tokenizer.to_str())
    step = core["pre_tokenizer"] or {}
    splits_as_gpt2 = step.get("type") == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]
    if kind not in KINDS or core["normalizer"] or not splits_as_gpt2:
        raise UserError(f"gguf=true is for models with tokenizer=bpe or gpt2; {USE_CONVERTER}")
    if arch.rope_scaling and arch.rope_scaling.type not in ("linear", "yarn"):
        raise UserError(f"gguf=true has no {arch.rope_scaling.type} rope_scaling; use linear or yarn")


def write_shape(writer: Any, arch: Architecture) -> None:
    writer.add_vocab_size(arch.vocab_size)
    writer.add_context_length(arch.block_size)
    writer.add_block_count(arch.n_layer)
    writer.add_embedding_length(arch.n_embd)
    writer.add_feed_forward_length(arch.mlp_width)
    writer.add_head_count(arch.n_head)
    if arch.positions == "learned":
        writer.add_layer_norm_eps(arch.norm_eps)
        return
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_width)
    writer.add_value_length(arch.head_width)
    writer.add_layer_norm_rms_eps(arch.norm_eps)
    writer.add_rope_dimension_count(arch.head_width)
    writer.add_rope_freq_base(arch.rope_theta)
    if scaling := arch.rope_scaling:
        writer.add_rope_scaling_type(require("gguf").RopeScalingType(scaling.type))
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(scaling.original_length)
    if arch.n_expert:
        writer.add_expert_count(arch.n_expert)
        writer.add_expert_used_count(arch.experts_per_token)
        writer.add_expert_feed_forward_length(arch.mlp_width)


def write_tokenizer(writer: Any, converted: Any, size: int, stop: list[int]) -> None:
    kinds, core = require("gguf").TokenType, json.loads(converted.backend_tokenizer.to_str())
    tokens = {id: (name, kinds.NORMAL) for name, id in core["model"]["vocab"].items()}
    for added in core["added_tokens"]:
        tokens[added["id"]] = (added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED)
    names, types = zip(*(tokens.get(id, (f"[PAD{id}]", kinds.UNUSED)) for id in range(size)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(names)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in core["model"]["merges"]])
    writer.add_bos_token_id(converted.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(converted.eos_token_id)
    others = [id for id in stop if id != converted.eos_token_id]
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(id)
    if converted.chat_template:
        writer.add_chat_template(converted.chat_template)


def their_layout(stock: Any, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Each weight as llama.cpp holds it, still under transformers' name."""
    for name, weight in stock.named_parameters():
        if kind == "gpt2" and ".c_" in name:
            weight = weight.t()
        if kind == "llama" and (".q_proj." in name or ".k_proj." in name):  # it rotates neighbouring channels together
            weight = weight.unflatten(0, (-1, 2, stock.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if ".experts." in name:
            name += ".weight"
        if ".gate_up_" in name:
            gate, weight = weight.chunk(2, dim=1)
            yield name.replace("gate_up", "gate"), gate
        yield name.replace("gate_up", "up"), weight


def save_gguf(stock: Any, arch: Architecture, converted: Any, stop: list[int], file: Path, half: bool) -> None:
    gguf, kind = require("gguf"), KINDS[stock.config.model_type]
    writer = gguf.GGUFWriter(file, kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    write_shape(writer, arch)
    write_tokenizer(writer, converted, arch.vocab_size, stop)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], arch.n_layer)
    for hub_name, weight in their_layout(stock, kind):
        name = names.get_name(hub_name, try_suffixes=(".weight", ".bias"))
        stays_exact = weight.ndim == 1 or name.endswith(("ffn_gate_inp.weight", "position_embd.weight"))
        writer.add_tensor(name, (weight.half() if half and not stays_exact else weight).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
