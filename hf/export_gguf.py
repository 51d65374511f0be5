"""A model as a GGUF file for llama.cpp, whose own converter takes only the BPEs that are on its list."""

import json
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from data.vocabulary import WORDS_WITH_MARKS
from trainer_config import Architecture
from utils import UserError

KINDS = {
    "GPT2LMHeadModel": "gpt2",
    "LlamaForCausalLM": "llama",
    "MixtralForCausalLM": "llama",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3moe",
}
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
NEEDS = (
    "gguf=true needs a language model of arch=llama or gpt2 with tokenizer=bpe or gpt2, as llama.cpp cannot run "
    "model.py, and has no byte tokenizer; for a Hub model, drop it and run convert_hf_to_gguf.py on the export"
)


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
        if scaling.type not in ("linear", "yarn"):
            raise UserError(f"gguf=true has no {scaling.type} rope_scaling; use linear or yarn")
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.type))
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(scaling.original_length)
    if arch.n_expert:
        writer.add_expert_count(arch.n_expert)
        writer.add_expert_used_count(arch.experts_per_token)
        writer.add_expert_feed_forward_length(arch.mlp_width)


def write_tokenizer(writer: Any, converted: Any, size: int, stop: list[int]) -> None:
    core = json.loads(converted.backend_tokenizer.to_str())
    step, merges = core["pre_tokenizer"] or {}, core["model"].get("merges")
    has_marks = json.dumps(WORDS_WITH_MARKS) in json.dumps(step)
    is_like_gpt2 = step.get("use_regex") and not step["add_prefix_space"]
    if core["normalizer"] or not merges or not (has_marks or is_like_gpt2):
        raise UserError(NEEDS)
    names = converted.convert_ids_to_tokens(range(size))
    types = [gguf.TokenType.NORMAL if name else gguf.TokenType.UNUSED for name in names]
    for added in core["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35" if has_marks else "gpt-2")
    writer.add_token_list([name or f"[PAD{id}]" for id, name in enumerate(names)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(converted.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(converted.eos_token_id)
    others = [id for id in stop if id != converted.eos_token_id]
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(id)
    if converted.chat_template:
        writer.add_chat_template(converted.chat_template)


def save_gguf(stock: Any, arch: Architecture, converted: Any, stop: list[int], folder: Path, dtype: str) -> None:
    """`stock` is the model as a class of transformers, if it is one."""
    if not (kind := KINDS.get(type(stock).__name__)):
        raise UserError(NEEDS)
    writer = gguf.GGUFWriter(folder / "model.gguf", kind)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"])
    write_shape(writer, arch)
    write_tokenizer(writer, converted, arch.vocab_size, stop)
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], arch.n_layer)

    def add(name: str, weight: Tensor) -> None:
        may_halve = weight.ndim > 1 and not name.endswith((".gate.weight", ".wpe.weight"))
        stored_as = gguf.GGMLQuantizationType[TYPES[dtype] if may_halve else "F32"]
        values = gguf.quantize(weight.contiguous().numpy(), stored_as)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), values, raw_dtype=stored_as)

    for name, weight in stock.named_parameters():
        if kind == "gpt2" and ".c_" in name:
            weight = weight.t()
        if kind == "llama" and (".q_proj." in name or ".k_proj." in name):  # it rotates neighbouring channels together
            weight = weight.unflatten(0, (-1, 2, arch.head_width // 2)).transpose(1, 2).flatten(0, 2)
        if ".experts." in name:
            name += ".weight"
        if ".gate_up_" in name:
            gate, weight = weight.chunk(2, dim=1)
            add(name.replace("gate_up", "gate"), gate)
        add(name.replace("gate_up", "up"), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
