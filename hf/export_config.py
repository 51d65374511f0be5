"""An export's JSON files, written so that transformers 4 reads in them what version 5 does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data.tokenizer import Tokenizer


@contextmanager
def edited(file: Path) -> Iterator[dict[str, Any]]:
    values = json.loads(file.read_bytes()) if file.exists() else {}
    yield values
    file.write_text(json.dumps(values, indent=2) + "\n")


def add_old_spellings(config: dict[str, Any]) -> None:
    """Version 4 takes no notice of `rope_parameters`, and would use its own defaults without a word."""
    if "text_config" in config:
        add_old_spellings(config["text_config"])
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:  # it has none, or one for each kind of layer
        return
    config["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope


def finish_configs(folder: Path, tokenizer: Tokenizer, token_ids: dict[str, Any], generates: bool) -> None:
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
