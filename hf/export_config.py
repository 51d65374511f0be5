"""An export's config.json, written so that transformers 4 reads in it what version 5 does."""

import json
from pathlib import Path
from typing import Any


def add_old_keys(config: dict) -> None:
    """Some families have `rope_parameters` for each kind of layer."""
    kind, rope = config.get("model_type", ""), config.get("rope_parameters") or {}
    if kind in ("qwen3_moe", "olmoe") and "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if kind == "modernbert-decoder":
        config["global_rope_theta"] = rope["full_attention"]["rope_theta"]
        config["local_rope_theta"] = rope["sliding_attention"]["rope_theta"]
    if kind in ("gemma3_text", "gemma3n_text", "olmo3"):
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    scaling = dict(rope)
    config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind.startswith("gpt_neox"):
        config |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if kind == "phi3" and "long_factor" in rope:  # which allows no other keys there
        scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else scaling


def save_config(config: Any, folder: Path) -> None:
    """Version 4 takes no notice of the keys that 5 has renamed, and would use its own defaults without a word."""
    values = json.loads(config.to_json_string())
    values["torch_dtype"] = values["dtype"]
    add_old_keys(values)
    add_old_keys(values.get("text_config", {}))
    (folder / "config.json").write_text(json.dumps(values, indent=2))
