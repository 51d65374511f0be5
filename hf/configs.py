"""A Hugging Face config.json as an Architecture, for the families that model.py has."""

from pathlib import Path

from data.files import explaining
from resume import as_stored
from trainer_config import Architecture

# Every switch is spelt out, so that an edit to a preset or a default does not change what these models are.
NO_EXTRAS = {"zero_init": False, "token_shift": False, "ngram": 1, "n_expert": 0, "qk_norm": False, "qkv_bias": False}
GPT2_SWITCHES = NO_EXTRAS | {"arch": "gpt2", "norm": "layer", "positions": "learned", "mlp": "gelu", "bias": True}
LLAMA_SWITCHES = NO_EXTRAS | {"arch": "llama", "norm": "rms", "positions": "rope", "mlp": "swiglu"}
# Our name for a setting, and config.json's. Export reads these the other way.
COMMON_KEYS = {"vocab_size": "vocab_size", "tie_embeddings": "tie_word_embeddings"}
GPT2_KEYS = COMMON_KEYS | {
    "n_layer": "n_layer",
    "n_head": "n_head",
    "n_embd": "n_embd",
    "n_hidden": "n_inner",
    "block_size": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
}
LLAMA_KEYS = COMMON_KEYS | {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_size",
    "head_dim": "head_dim",
    "n_hidden": "intermediate_size",
    "block_size": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
EXPERT_KEYS = LLAMA_KEYS | {
    "n_expert": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "aux_loss_coef": "router_aux_loss_coef",
}
FAMILY_KEYS = {
    "gpt2": GPT2_KEYS,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA_KEYS),
    "mixtral": EXPERT_KEYS,
    "qwen3_moe": EXPERT_KEYS | {"n_hidden": "moe_intermediate_size"},
}
# The values for which model.py computes what transformers does.
SUPPORTED_VALUES: dict[str, tuple] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu"),
    "hidden_act": ("silu",),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False, None),
    "use_sliding_window": (False, None),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
    "rope_type": ("default", "linear", "dynamic", "yarn", "llama3"),
    "beta_fast": (32,),
    "beta_slow": (1,),
    "partial_rotary_factor": (1, None),
    "truncate": (True,),
    "attention_factor": (None,),
    "mscale": (None,),
}


class Unsupported(Exception):
    """What a model has and model.py does not."""


def decoder_switches(config: dict) -> dict:
    kind = config.get("model_type")
    if kind not in FAMILY_KEYS:
        raise Unsupported(f"the {kind} family")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "tie_word_embeddings": kind == "gpt2",
        "norm_topk_prob": kind != "qwen3_moe",
        "num_local_experts": config.get("num_experts"),
        "router_aux_loss_coef": 0.001,
        "resid_pdrop": 0.1,
        "rope_theta": 10000.0,
        "rope_type": rope.get("type", "default"),
    }
    config = defaults | config | rope
    for key, usual in SUPPORTED_VALUES.items():
        if key in config and config[key] not in usual:
            raise Unsupported(f"{key}={config[key]}")
    if kind in ("mistral", "mixtral") and config.get("sliding_window"):
        raise Unsupported("a sliding window")
    switches = {ours: config.get(theirs) for ours, theirs in FAMILY_KEYS[kind].items()}
    if kind == "gpt2":
        switches["mlp"] = "exact_gelu" if config.get("activation_function") == "gelu" else "gelu"
        return GPT2_SWITCHES | switches
    switches["bias"] = bool(config.get("attention_bias") or config.get("mlp_bias"))  # a missing bias is zero
    switches["qkv_bias"] = kind == "qwen2"
    switches["qk_norm"] = kind in ("qwen3", "qwen3_moe")
    if config["rope_type"] != "default":
        factors = {key: rope[key] for key in ("factor", "low_freq_factor", "high_freq_factor") if key in rope}
        length = rope.get("original_max_position_embeddings", switches["block_size"])
        switches["rope_scaling"] = factors | {"type": config["rope_type"], "original_length": length}
    return LLAMA_SWITCHES | switches


def read_architecture(config: dict, folder: Path) -> Architecture:
    """Raises `Unsupported` for a model that model.py cannot be."""
    problem = f"{folder / 'config.json'} is incomplete, or no model that trainlet can build"
    with explaining(problem, "save the model again", (KeyError, ValueError)):
        if config.get("model_type") == "trainlet":
            return Architecture(**as_stored(config["trainlet"]))
        if "trainlet_vision" in config:  # our own export as a LLaVA
            switches = decoder_switches(config | config["text_config"]) | config["trainlet_vision"]
        else:
            switches = decoder_switches(config)
        switches["reward_head"] = "SequenceClassification" in str(config.get("architectures"))
        return Architecture(**as_stored(switches))
