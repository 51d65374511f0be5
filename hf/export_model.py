"""A model as a stock transformers class where one computes the same, and else with its own code alongside."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from data.tokenizer import IMAGE, Tokenizer
from hf.export_tokenizer import has_class_token
from hf.pretrained import gpt2_name
from model import Model
from trainer_config import Architecture
from utils import HOME, UserError, require

MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "block_sparse_moe"}


def stock_type(arch: Architecture, tokenizer: Tokenizer) -> str | None:
    parts = (arch.norm, arch.positions, arch.mlp)
    if arch.token_shift or arch.ngram > 1:
        return None
    if parts == ("layer", "learned", "gelu"):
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
    weights = heads | {
        prefix + ".".join(names.get(part, part) for part in name.split(".")): p for name, p in ours.items()
    }
    renamed = (
        name.replace("vision.encoder.", "model.vision_tower.").replace(
            "vision.linear", "model.multi_modal_projector.linear"
        )
        for name in vision
    )
    return weights | dict(zip(renamed, vision.values(), strict=True))


def save_model(model: Model, tokenizer: Tokenizer, token_ids: dict[str, Any], folder: Path, dtype: torch.dtype) -> str:
    """Returns how to load it, with {} for the folder."""
    arch, transformers = model.arch, require("transformers")
    if (missing := token_ids["pad_token_id"] + 1 - arch.vocab_size) > 0:  # a reward model's padding token
        model.embed_tokens.weight.data = F.pad(model.embed_tokens.weight.data, (0, 0, 0, missing))
        arch.vocab_size += missing
    auto = "AutoModelForSequenceClassification" if arch.reward_head else "AutoModelForCausalLM"
    kind, image_id = stock_type(arch, tokenizer), tokenizer.added.get(IMAGE)
    if kind is None:
        save_with_code(model, token_ids | {"image_token_id": image_id}, auto, folder, dtype)
        return f"{auto}.from_pretrained({{}}, trust_remote_code=True)"
    config = transformers.AutoConfig.for_model(
        kind, **stock_config(arch, kind), **token_ids, **{"num_labels": 1} if arch.reward_head else {}
    )
    if arch.vision:
        auto = "AutoModelForImageTextToText"
        config = transformers.LlavaConfig(
            vision_config=transformers.AutoConfig.for_model(**arch.vision["config"]), text_config=config,
            image_token_index=image_id,
            vision_feature_layer=-1, vision_feature_select_strategy="default" if has_class_token(arch) else "full",
            image_seq_length=arch.patches, tie_word_embeddings=arch.tie_embeddings,
        )  # fmt: skip
    stock_class = getattr(transformers, auto)._model_mapping[type(config)]
    stock = stock_class.from_pretrained(None, config=config, state_dict=stock_weights(model, kind), dtype=torch.float32)
    ids = torch.arange(min(16, arch.block_size, arch.vocab_size - 2))[None]
    with torch.no_grad():  # model.py is there to be edited, and a stock class would then be another model
        ours, theirs = model(ids)[0], stock(ids).logits
    if not torch.allclose(ours[:, -1] if arch.reward_head else ours, theirs, rtol=1e-3, atol=1e-2):
        raise UserError(
            f"model.py no longer computes what {stock_class.__name__} does; make stock_type return None for it"
        )
    stock.to(dtype).save_pretrained(folder)
    return f"{auto}.from_pretrained({{}})"


def save_with_code(model: Model, token_ids: dict[str, Any], auto: str, folder: Path, dtype: torch.dtype) -> None:
    """model.py and layers/ travel as they are, so the export follows any edit to them. They need only torch."""
    arch = model.arch
    for file in [HOME / "model.py", *HOME.glob("layers/[!_]*.py"), Path(__file__).with_name("modeling_trainlet.py")]:
        code = file.read_text("utf-8").replace(
            "from trainer_config import Architecture", "from types import SimpleNamespace as Architecture"
        )
        code = re.sub(r"^from (?:layers\.(\w+)|(model)) import", r"from .\1\2 import", code, flags=re.MULTILINE)
        (folder / file.name).write_text(code, "utf-8")
    name = auto.replace("AutoModel", "Trainlet")
    config = token_ids | {
        "model_type": "trainlet", "architectures": [name], "dtype": str(dtype).removeprefix("torch."),
        "auto_map": {"AutoConfig": "modeling_trainlet.TrainletConfig", auto: f"modeling_trainlet.{name}"},
        "vocab_size": arch.vocab_size, "hidden_size": arch.n_embd, "num_hidden_layers": arch.n_layer,
        "max_position_embeddings": arch.block_size, "tie_word_embeddings": False, "trainlet": arch.model_dump(),
        "derived": {key: getattr(arch, key) for key in ("kv_heads", "head_width", "mlp_width", "patches")},
    }  # fmt: skip
    (folder / "config.json").write_text(
        json.dumps(config | ({"id2label": {0: "score"}} if arch.reward_head else {}), indent=1)
    )
    weights = {f"model.{name}": p.data.to(dtype) for name, p in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
