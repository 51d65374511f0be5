"""A model as one of transformers' own classes, if one computes the same."""

import re
from typing import Any

import torch
from torch import Tensor

from data.tokenizer import IMAGE, Tokenizer
from hf.export_tokenizer import has_class_token
from hf.pretrained import MIXTRAL_NAMES, STANDARD_WEIGHT, gpt2_name, renamed
from layers.head import plain_weight
from model import Model
from trainer_config import Architecture
from utils import name_list, require

OTHER_STOCK_WEIGHT = re.compile(r"vision\.(encoder|linear_[12])\..*")
TOLERANCE = 1e-4  # of a hidden state's length. Rounding makes 2e-6 in SmolLM2-135M, over 8,192 tokens.


class Differs(Exception):
    """model.py has been edited, and is no longer the class that its config stands for. The message says how."""


def stock_type(arch: Architecture, tokenizer: Tokenizer) -> str | None:
    parts = (arch.norm, arch.positions, arch.mlp)
    if arch.token_shift or arch.ngram > 1 or arch.recall:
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


def stock_config(arch: Architecture, kind: str) -> dict[str, Any]:
    config: dict[str, Any] = {"vocab_size": arch.vocab_size, "tie_word_embeddings": arch.tie_embeddings}
    if kind == "gpt2":
        sizes = {"n_layer": arch.n_layer, "n_head": arch.n_head, "n_embd": arch.n_embd, "n_inner": arch.mlp_width}
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), arch.dropout)
        config["activation_function"] = "gelu_new" if arch.mlp == "gelu" else "gelu"
        return config | sizes | dropout | {"n_positions": arch.block_size, "layer_norm_epsilon": arch.norm_eps}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": arch.rope_theta}
    context: int | None = arch.block_size
    if scaling := arch.rope_scaling:
        rope |= {"rope_type": scaling.type, "factor": scaling.factor}
        if scaling.type in ("yarn", "llama3"):
            rope["original_max_position_embeddings"] = scaling.original_length
        if scaling.type == "llama3":
            rope |= {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
        if scaling.type == "dynamic":  # transformers starts stretching at this length
            context = scaling.original_length
    experts = {"num_experts_per_tok": arch.experts_per_token, "router_aux_loss_coef": arch.aux_loss_coef}
    extras: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": arch.bias or arch.qkv_bias, "mlp_bias": arch.bias},
        "qwen3": {"attention_bias": arch.qkv_bias},
        "mixtral": experts | {"num_local_experts": arch.n_expert},
        "qwen3_moe": experts
        | {"num_experts": arch.n_expert, "moe_intermediate_size": arch.mlp_width, "norm_topk_prob": True},
    }
    return config | extras.get(kind, {}) | {
        "num_hidden_layers": arch.n_layer, "hidden_size": arch.n_embd, "intermediate_size": arch.mlp_width,
        "num_attention_heads": arch.n_head, "num_key_value_heads": arch.kv_heads, "head_dim": arch.head_width,
        "rms_norm_eps": arch.norm_eps, "max_position_embeddings": context, "rope_parameters": rope,
    }  # fmt: skip


def stock_weights(model: Model, kind: str) -> dict[str, Tensor]:
    """Under the Hub's names. A shared block is written once for each depth at which it runs."""
    ours = {name: p.data for name, p in model.named_parameters() if not name.startswith("layers.")}
    for depth, block in enumerate(model.order):
        ours |= {f"layers.{depth}.{name}": p.data.clone() for name, p in model.layers[block].named_parameters()}
    if model.arch.qkv_bias and kind in ("llama", "qwen3"):  # these have a bias on all four projections or on none
        for depth in range(model.arch.n_layer):
            ours.setdefault(f"layers.{depth}.self_attn.o_proj.bias", torch.zeros(model.arch.n_embd))
    heads = {name: ours.pop(name) for name in ("lm_head.weight", "score.weight") if name in ours}
    if kind == "gpt2":
        for name, weight in list(ours.items()):
            if not name.startswith("embed"):  # GPT-2 always has biases
                ours.setdefault(name.rpartition(".")[0] + ".bias", torch.zeros(len(weight)))
        parts: dict[str, list[Tensor]] = {}
        for name in sorted(ours, key=lambda name: name.replace(".q_proj", ".a_proj")):  # q, k, v side by side
            parts.setdefault(f"transformer.{gpt2_name(name)}", []).append(
                ours[name].T if name.endswith("_proj.weight") else ours[name]
            )
        return heads | {name: torch.cat(pieces, -1).contiguous() for name, pieces in parts.items()}
    vision = {name: ours.pop(name) for name in list(ours) if name.startswith("vision.")}
    names = MIXTRAL_NAMES if kind == "mixtral" else {}
    prefix = "model.language_model." if vision else "model."
    weights = heads | {prefix + renamed(name, names): weight for name, weight in ours.items()}
    for name, weight in vision.items():
        name = name.replace("vision.encoder.", "model.vision_tower.")
        weights[name.replace("vision.linear", "model.multi_modal_projector.linear")] = weight
    return weights


def stock_model(model: Model, tokenizer: Tokenizer, token_ids: dict[str, Any], length: int) -> tuple[Any, str] | None:
    """The transformers model that equals `model` over `length` tokens, and the Auto class that loads it.

    None if no class has this architecture. If one should have, and does not, `Differs` is raised.
    """
    arch, transformers = model.arch, require("transformers")
    kind = stock_type(arch, tokenizer)
    if kind is None:
        return None
    auto, labels = "AutoModelForCausalLM", {}
    if arch.reward_head:
        auto, labels = "AutoModelForSequenceClassification", {"num_labels": 1}
    config = transformers.AutoConfig.for_model(kind, **stock_config(arch, kind), **token_ids, **labels)
    if arch.vision:
        auto = "AutoModelForImageTextToText"
        config = transformers.LlavaConfig(
            vision_config=transformers.AutoConfig.for_model(**arch.vision["config"]),
            text_config=config,
            image_token_index=tokenizer.added[IMAGE],
            vision_feature_layer=-1,
            vision_feature_select_strategy="default" if has_class_token(arch) else "full",
            image_seq_length=arch.patches,
            tie_word_embeddings=arch.tie_embeddings,
            trainlet_vision=arch.model_dump(include={"vision", "vision_encoder", "image_size"}),  # to load it back
        )
    stock_class = getattr(transformers, auto)._model_mapping[type(config)]
    differs = f"model.py no longer computes what {stock_class.__name__} does"
    names = [name for name, _ in model.named_parameters()]
    if extra := [name for name in names if not (STANDARD_WEIGHT.fullmatch(name) or OTHER_STOCK_WEIGHT.fullmatch(name))]:
        raise Differs(f"{differs}: it also has {name_list(extra)}")
    stock, report = stock_class.from_pretrained(
        None,
        config=config,
        state_dict=stock_weights(model, kind),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    misfits = [*report["missing_keys"], *report["unexpected_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if misfits := [name for name in misfits if "vision_tower" not in name]:
        raise Differs(f"{differs}: they differ in {name_list(misfits)}")
    if difference := first_difference(model, stock, length, tokenizer.end_id):
        raise Differs(f"{differs}: {difference}")
    return stock, auto


@torch.no_grad()
def first_difference(model: Model, stock: Any, length: int, end: int) -> str | None:
    """Hidden states are compared at every position, since all the logits of a long context might not fit in memory."""
    arch = model.arch
    ordinary = max(1, arch.vocab_size - 2)  # the last ids may stand for padding or an image
    ids = torch.randint(ordinary, (1, length), generator=torch.Generator().manual_seed(0))
    ids[0, length // 3 :: 97] = min(end, arch.vocab_size - 1)  # an edit may act on the ends of documents
    ours = model.features(ids)[0][0]
    theirs = stock.base_model(ids, use_cache=False).last_hidden_state[0]
    if ours.shape != theirs.shape:
        return "their hidden states have different shapes"
    error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
    # Among thousands of tokens, rounding may tip a few over to another expert.
    allowed = length // 100 if arch.n_expert else 0
    tolerance = 10 * TOLERANCE if arch.rope_scaling else TOLERANCE  # stretched angles are rounded differently
    wrong = (~(error <= tolerance)).nonzero()[:, 0]
    if len(wrong) > allowed:
        return f"their hidden states differ from position {int(wrong[0])} of {length} on"
    if not arch.reward_head and plain_weight(model.logits, ours) is not model.head_weight:
        return "Model.logits does more than multiply by the head"
    short = torch.arange(min(16, length, ordinary))[None]
    outputs = model(short)[0]
    if not torch.allclose(outputs[:, -1] if arch.reward_head else outputs, stock(short).logits, rtol=1e-3, atol=1e-2):
        return "their outputs differ"
    return None
