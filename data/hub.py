"""Models and data sets on the Hub: their names, and fetching them."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from data.files import cached, explaining
from utils import UserError, digest, read_json, require

FIX = "check the name and the network; if it is gated, accept its terms on its page and set HF_TOKEN"
HUB_PATH = re.compile(
    r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(?P<inside>/.*)?"
)


def snapshot(name: str, repository: str, **options: Any) -> Path:
    """The repository's folder in the Hub's cache. `name` goes into the error."""
    if not sys.stderr.isatty():
        require("huggingface_hub.utils").disable_progress_bars()
    with explaining(f"cannot fetch {name} from the Hub", FIX):
        return Path(require("huggingface_hub").snapshot_download(repository, **options))


def hub_dataset(name: str, cache: Path, pinned: dict[str, str]) -> tuple[Path, str, Callable]:
    """For hf://datasets/OWNER/NAME[@REVISION][/FILES]: a folder with an empty file for each of the repository's,
    FILES, and a function that fetches one of the folder's files. `pinned` keeps a run to its commit.
    """
    if not (parts := HUB_PATH.fullmatch(name)):
        raise UserError(f"{name} names no data set; write hf://datasets/OWNER/NAME[@REVISION]/FILES")
    hub, repository = require("huggingface_hub"), parts["repository"]
    revision = parts["revision"] and unquote(parts["revision"]).replace("~parquet", "refs/convert/parquet")
    if name not in pinned:
        least = {"repo_type": "dataset", "revision": revision, "allow_patterns": ".gitattributes"}
        pinned[name] = snapshot(name, repository, **least).name  # which also works offline, from the Hub's cache

    def ask(function: Callable, *arguments: str) -> Any:
        with explaining(f"cannot fetch {name} from the Hub", FIX):
            return function(repository, *arguments, repo_type="dataset", revision=pinned[name])

    def write_names(to: Path) -> None:
        for file in map(to.joinpath, ask(hub.HfApi().list_repo_files)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()

    def fetch(file: Path) -> Path:
        return Path(ask(hub.hf_hub_download, file.relative_to(names).as_posix()))

    names = cached(cache / digest(repository, pinned[name]), write_names)
    return names, (parts["inside"] or "").strip("/"), fetch


def hub_id(name: str) -> str:
    """The GPT-2 models may be named without their owner."""
    if re.fullmatch("gpt2(-medium|-large|-xl)?", name):
        return f"openai-community/{name}"
    return "distilbert/distilgpt2" if name == "distilgpt2" else name


def read_config(file: Path) -> dict:
    """One of the JSON files in a model's folder."""
    with explaining(f"{file} is damaged", "save the model again", (ValueError, TypeError, RecursionError)):
        return {**read_json(file)}


def is_peft_folder(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()


def adapter_base(folder: Path) -> str:
    """The name of the model that an adapter of peft's is for."""
    file = folder / "adapter_config.json"
    config = read_config(file)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str):
        raise UserError(f"{file} names no model to go onto; set its base_model_name_or_path")
    base = Path(name).expanduser()
    if is_peft_folder(base) or not (base.is_dir() or is_hub_id(hub_id(name))):
        raise UserError(f"{file} is for {name}, which is no model here; correct its base_model_name_or_path")
    return f"{name}@{revision}" if revision and not base.is_dir() else name


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.is_dir()


def hub_folder(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder `name`, or else the Hub model of that name, downloaded once."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    repository, _, asked = name.partition("@")
    repository, revision = hub_id(repository), revision or asked or None
    if not is_hub_id(repository):
        raise UserError(f"{name} is no folder here, and no Hub id such as HuggingFaceTB/SmolLM2-135M; check the name")
    wanted = ["*.json", "merges.txt", "*.jinja", "tokenizer.model"]
    if weights:
        wanted += ["model*.safetensors", "adapter_model.safetensors"]
    return snapshot(name, repository, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"])
