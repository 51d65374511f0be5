"""An export's config.json, written so that transformers 4 reads in it what version 5 does."""

import json
from pathlib import Path
from typing import Any


def add_old_rope_keys(config: dict, kind: str, rope: dict) -> None:
    """`rope` is its `rope_parameters`, which a family that version 4 lacks may have for each kind of layer."""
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
    for part in (values, values.get("text_config", {})):
        if "num_local_experts" in part and part["model_type"] in ("qwen3_moe", "olmoe"):
            part["num_experts"] = part["num_local_experts"]
        if rope := part.get("rope_parameters"):
            add_old_rope_keys(part, part["model_type"], rope)
    (folder / "config.json").write_text(json.dumps(values, indent=2))
