"""A model as one of transformers' own classes, if one computes the same."""

from typing import Any

import torch
import transformers
from torch import Tensor

from data.tokenizer import IMAGE, Tokenizer
from errors import name_list
from hf.configs import FAMILY_KEYS
from hf.pretrained import our_part, their_name, without_prefix
from hf.transformers_model import blank_from_config
from layers.vision import patch_count
from model import Model
from trainer_config import Architecture
from utils import say

TOLERANCE = 1e-4  # of a hidden state's length. Rounding makes 2e-6 in SmolLM2-135M, over 8,192 tokens.


class Differs(Exception):
    """model.py has been edited, and is no longer the class that its config stands for. The message says how."""


def stock_type(arch: Architecture, tokenizer: Tokenizer) -> str | None:
    parts = (arch.norm, arch.positions, arch.mlp)
    extras = (arch.token_shift, arch.key_shift, arch.gated_attention, arch.value_embedding, arch.ngram > 1, arch.recall)
    if arch.transformers or any(extras):
        return None
    if parts in (("layer", "learned", "gelu"), ("layer", "learned", "exact_gelu")):
        plain_heads = arch.kv_heads == arch.n_head and arch.head_width * arch.n_head == arch.n_embd
        return "gpt2" if plain_heads and not (arch.qk_norm or arch.n_expert or arch.vision) else None
    if parts != ("rms", "rope", "swiglu") or arch.n_embd % arch.n_head:
        return None
    if arch.n_expert:
        return None if arch.bias or arch.qkv_bias else "qwen3_moe" if arch.qk_norm else "mixtral"
    if arch.qk_norm:
        return None if arch.bias else "qwen3"
    # AutoTokenizer imposes Qwen's own steps on the tokenizer of any qwen2 model, so others go out as Llamas.
    qwens = tokenizer.spec.get("tokenizer", {}).get("normalizer") == {"type": "NFC"}
    return "qwen2" if arch.qkv_bias and qwens and not arch.bias else "llama"


def auto_class(arch: Architecture, is_stock: bool = False) -> str:
    """The class of transformers that loads an export."""
    if arch.vision and is_stock:
        return "AutoModelForImageTextToText"
    return "AutoModelForSequenceClassification" if arch.reward_head else "AutoModelForCausalLM"


def stock_config(arch: Architecture, kind: str) -> dict:
    values = dict(arch, n_kv_head=arch.kv_heads, head_dim=arch.head_width, n_hidden=arch.mlp_width)
    config = {theirs: values[ours] for ours, theirs in FAMILY_KEYS[kind].items()}
    if arch.reward_head:
        config["num_labels"] = 1
    if kind == "gpt2":
        config["activation_function"] = "gelu_new" if arch.mlp == "gelu" else "gelu"
        return config | dict.fromkeys(("embd_pdrop", "attn_pdrop"), arch.dropout)
    if scaling := arch.rope_scaling:
        rope = config["rope_parameters"] = {"rope_type": scaling.type, "factor": scaling.factor}
        if scaling.type in ("yarn", "llama3"):
            rope["original_max_position_embeddings"] = scaling.original_length
        if scaling.type == "llama3":
            rope |= scaling.model_dump(include={"low_freq_factor", "high_freq_factor"})
        if scaling.type == "dynamic":  # transformers starts stretching at this length
            config["max_position_embeddings"] = scaling.original_length
    if arch.n_expert:  # each family reads those of these keys that it knows
        return config | {"intermediate_size": arch.mlp_width, "norm_topk_prob": True}
    return config | {"attention_bias": arch.bias or arch.qkv_bias, "mlp_bias": arch.bias}


def stock_model(model: Model, tokenizer: Tokenizer, token_ids: dict, length: int) -> Any:
    """The transformers model that equals `model` over `length` tokens.

    None if no class has this architecture. If one should have, and does not, `Differs` is raised.
    """
    arch = model.arch
    kind = stock_type(arch, tokenizer)
    if kind is None:
        return None
    config = transformers.AutoConfig.for_model(kind, **stock_config(arch, kind), **token_ids)
    if arch.vision:
        has_class_token = not arch.vision["config"]["model_type"].startswith("siglip")
        config = transformers.LlavaConfig(
            vision_config=transformers.AutoConfig.for_model(**arch.vision["config"]),
            text_config=config,
            image_token_index=tokenizer.added[IMAGE],
            vision_feature_layer=-1,
            vision_feature_select_strategy="default" if has_class_token else "full",
            image_seq_length=patch_count(arch),
            tie_word_embeddings=arch.tie_embeddings,
            trainlet_vision=arch.model_dump(include={"vision", "vision_encoder", "image_size"}),  # to load it back
        )
    stock = blank_from_config(auto_class(arch, is_stock=True), config).eval().requires_grad_(False)
    if length > 1024:  # it takes a while
        say(f"comparing with transformers over {length} of {arch.block_size} positions; check_tokens sets how many")
    if difference := copy_weights(model, stock) or first_difference(model, stock, length, tokenizer.end_id):
        raise Differs(f"model.py no longer computes what {type(stock).__name__} does: {difference}")
    return stock


def copy_weights(model: Model, stock: Any) -> str | None:
    """Says which of ours have no place. A weight that only `stock` has, such as a bias, is zero."""
    theirs = {without_prefix(name): weight.zero_() for name, weight in stock.named_parameters()}
    ours = {name: weight for name, weight in model.named_parameters() if not name.startswith("layers.")}
    for depth, block in enumerate(model.order):  # a shared block is written once for each depth at which it runs
        ours.update(model.layers[block].named_parameters(f"layers.{depth}"))
    mismatched = []
    for name, weight in ours.items():
        key = their_name(name, theirs)
        if key and (place := our_part(name, key, theirs[key])).shape == weight.shape:
            place.copy_(weight)
        else:
            mismatched.append(name)
    return f"they differ in {name_list(mismatched)}" if mismatched else None


def unequal_rows(ours: Tensor, theirs: Tensor, tolerance: float) -> list[int]:
    if ours.shape != theirs.shape:
        return list(range(len(theirs)))
    is_close = (ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)
    return (~is_close).nonzero()[:, 0].tolist()


def first_difference(model: Model, stock: Any, length: int, end: int) -> str | None:
    """Hidden states are compared at every position, since all the logits of a long context might not fit in memory."""
    arch, generator = model.arch, torch.Generator().manual_seed(0)
    ordinary = max(1, arch.vocab_size - 2)  # the last ids may stand for padding or an image
    ids = torch.randint(ordinary, (1, length), generator=generator)
    ids[0, length // 3 :: 97] = min(end, arch.vocab_size - 1)  # an edit may act on the ends of documents
    theirs = stock.base_model(ids, use_cache=False).last_hidden_state[0]
    tolerance = 10 * TOLERANCE if arch.rope_scaling else TOLERANCE  # stretched angles are rounded differently
    wrong = unequal_rows(model.features(ids)[0][0], theirs, tolerance)
    # Among thousands of tokens, rounding may tip a few over to another expert.
    if len(wrong) > (length // 100 if arch.n_expert else 0):
        return f"their hidden states differ from position {wrong[0]} of {length} on"
    if arch.reward_head:
        short = torch.arange(min(16, length, ordinary))[None]
        is_close = torch.allclose(model(short)[0][:, -1], stock(short).logits, rtol=1e-3, atol=1e-2)
        return None if is_close else "their scores differ"
    # The smallest of these states show a bias, and the largest reach any cap.
    hidden = torch.randn(13, arch.n_embd, generator=generator) * torch.logspace(-4, 8, 13)[:, None]
    if unequal_rows(model.logits(hidden[None])[0], stock.lm_head(hidden), TOLERANCE):
        return "Model.logits does more than multiply by the head"
    return None
