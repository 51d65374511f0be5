"""An export's JSON files, written so that transformers 4 reads in them what version 5 does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data.tokenizer import Tokenizer

WITH_TWO_ROPES = ("gemma3_text", "gemma3n_text", "olmo3")


@contextmanager
def edited(file: Path) -> Iterator[dict]:
    values = json.loads(file.read_bytes()) if file.exists() else {}
    yield values
    file.write_text(json.dumps(values, indent=2) + "\n")


def old_rope_keys(kind: str, parameters: dict) -> dict:
    """`rope_parameters` as version 4 spells them for this kind of model."""
    keys: dict = {}
    if kind == "modernbert-decoder":
        return {
            "global_rope_theta": parameters["full_attention"]["rope_theta"],
            "local_rope_theta": parameters["sliding_attention"]["rope_theta"],
        }
    if kind in WITH_TWO_ROPES:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"]
    if "rope_theta" not in parameters:  # one for each kind of layer, in a family that version 4 lacks
        return {}
    scaling = dict(parameters)
    keys["rope_theta"] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        keys["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    if kind.startswith("gpt_neox"):
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys.get("partial_rotary_factor", 1.0)}
    if kind == "phi3" and "long_factor" in scaling:  # which allows no other keys there
        scaling = {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    is_scaled = parameters.get("rope_type", "default") != "default"
    return keys | {"rope_scaling": scaling if is_scaled else None}


def add_old_spellings(config: dict) -> None:
    """Version 4 takes no notice of the keys that 5 has renamed, and would use its own defaults without a word."""
    if "text_config" in config:
        add_old_spellings(config["text_config"])
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    if "num_local_experts" in config and config["model_type"] in ("qwen3_moe", "olmoe"):
        config["num_experts"] = config["num_local_experts"]
    if config.get("rope_parameters"):
        config |= old_rope_keys(config["model_type"], config["rope_parameters"])


def finish_configs(folder: Path, tokenizer: Tokenizer, token_ids: dict, generates: bool) -> None:
    """The base model's generation config is kept, with the tokens that this model stops on."""
    if (folder / "config.json").exists():
        with edited(folder / "config.json") as config:
            add_old_spellings(config)
    if not generates:
        (folder / "generation_config.json").unlink(missing_ok=True)
        return
    with edited(folder / "generation_config.json") as generation:
        generation.clear()
        generation |= token_ids | tokenizer.spec.get("generation_config", {})
        generation["eos_token_id"] = token_ids["eos_token_id"]
        generation.pop("_from_model_config", None)  # with it, transformers may prefer config.json
