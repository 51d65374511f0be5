"""The tokenizer in a Hugging Face model's folder, with what an export is to hand on of that folder."""

import base64
import json
from pathlib import Path
from typing import Any

from data.chars import END
from data.files import explaining
from data.hub import read_config
from utils import UserError, require


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def read_settings(file: Path) -> dict:
    return read_config(file) if file.exists() else {}


def read_core(folder: Path) -> Any:
    """tokenizer.json as it stands. Older folders lack it, and transformers then makes one of their other files."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} has no tokenizer.json; write one with transformers' tokenizer.save_pretrained")
    file = folder / "tokenizer.json"
    library = require("tokenizers" if file.exists() else "transformers")
    with explaining(f"cannot read the tokenizer in {folder}", "save it again"):
        if file.exists():
            return library.Tokenizer.from_file(str(file))
        return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


def read_template(folder: Path, config: dict) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):
        return {named["name"]: named["template"] for named in template}.get("default")
    return template


def hub_spec(folder: Path) -> dict:
    config = read_settings(folder / "special_tokens_map.json") | read_settings(folder / "tokenizer_config.json")
    names = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    core = read_core(folder)
    core.no_padding()
    end = names.get("eos_token") or names.get("sep_token") or END
    core.add_special_tokens([end])
    framed, bare = core.encode("a").ids, core.encode("a", add_special_tokens=False).ids
    spec = {
        "kind": "huggingface",
        "tokenizer": json.loads(core.to_str()),
        "end": end,
        "begin": names.get("bos_token"),
        "start_ids": framed[: framed.index(bare[0])] if bare else [],
        "chat_template": read_template(folder, config),
    }
    if generation := read_settings(folder / "generation_config.json"):
        spec["generation_config"] = generation
    if (folder / "tokenizer.model").exists():
        spec["sentencepiece"] = base64.b64encode((folder / "tokenizer.model").read_bytes()).decode()
    return spec
