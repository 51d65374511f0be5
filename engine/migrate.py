"""Runs of earlier formats, as today's code reads them. Opening one changes nothing on disk; a resume writes today's.

Run folder 1 lists the steps at which a run had finished apart from the other kept ones. It held out the end of
its text, which no line divided. Its URLs are whole, and were cached without a version. Its first runs lack
`eval_tokens` and `format`, and what tools compare runs by.
Checkpoint 2 names the optimiser's tensors "WEIGHT/KEY", and tags each of its other values with a type.
Checkpoint 1 has no such values, and does not list the frozen weights.
"""

import os
import re
from pathlib import Path
from typing import Any

from checkpoint import CHECKPOINT_FORMAT, RUN_FORMAT, saved_steps
from data.formats import kind
from data.listing import expand
from data.sources import USUAL
from data.tokenizer import read_tokenizer
from engine.build import blank_model, multiplied_params
from engine.plot import read_metrics
from engine.source import open_source
from resume import Checkpoint, as_stored, load_record, read_tensors
from settings import nest, without_secrets
from trainer_config import Architecture

ONCE_READ_AS_TEXT = re.compile(r"\.(csv|psv|tsv|jl|jsonlines)(\.\w+)?$", re.IGNORECASE)


def upgrade_record(record: dict, run: Path) -> dict:
    record = without_secrets(record)
    settings = record["settings"] | {"data.val_parts": 1, "data.separator": ""}
    settings["data.pinned"] = dict.fromkeys(re.findall(r"'(https?://[^']+)", str(settings)), "")
    if "training.eval_tokens" not in settings:  # it goes on with the rows that it has always read
        rows = settings.pop("training.eval_iters") * settings["training.batch_size"]
        settings |= {"training.eval_tokens": rows * settings["training.block_size"], "data.format": "legacy"}
    if settings["data.format"] == "legacy":
        data, cwd = nest(settings)["data"], Path(record["cwd"])
        data["sources"] = {name: same_reading(source, cwd) for name, source in data.get("sources", {}).items()}
        settings |= {f"data.{key}": value for key, value in same_reading(data, cwd).items()}
    settings.setdefault("training.ngram_lr", None)  # or today's dial would set it
    settings["grpo.reward_fn"] = re.findall(r"[^][, ][^][,]*", settings["grpo.reward_fn"])
    if "flops_per_token" not in record:
        arch = Architecture(**as_stored(record["architecture"]))
        attention = 12 * arch.n_layer * arch.n_head * arch.head_width * settings["training.block_size"]
        record["flops_per_token"] = 6 * multiplied_params(blank_model(arch)) + attention
        record["tokenizer"] = read_tokenizer(run).fingerprint
    record.setdefault("last_step", settings.get("training.max_iters", 0))
    kept = sorted({*record.pop("finished_steps", []), *record.get("kept_steps", [])})
    return record | {"format": RUN_FORMAT, "settings": settings, "kept_steps": kept}


def same_reading(source: dict, cwd: Path) -> dict:
    """Such a run read CSV as text, and left out the folders that a pattern matched beside files."""
    same: dict = {"format": "auto", "train": [], "val": [], "dev": []}
    for split in ("train", "val", "dev"):
        for name in source.get(split) or []:
            found = list(map(str, expand(name) or expand(name, cwd)))
            files = list(filter(os.path.isfile, found))
            read = files or [str(path) for folder in found for path in Path(folder).rglob("*.*")] or [name]
            tables = [path for path in read if kind(Path(path)) in USUAL]
            if any(map(ONCE_READ_AS_TEXT.search, read)):
                if tables and not files and 2 * sum(map(os.path.getsize, tables)) > sum(map(os.path.getsize, read)):
                    files = tables  # of a folder, only the kind that makes up most was read
                else:
                    same["format"] = "text"
            same[split] += files if files and files != found else [name]
    return source | same


def upgrade_manifest(checkpoint: Checkpoint) -> dict:
    manifest, run = dict(checkpoint.manifest), checkpoint.run
    record: Any = load_record(run)
    if "frozen" not in manifest:  # all of the base, but for the head that a reward model replaces
        base = open_source(str(run / "base")).weights if record["partial"] else {}
        manifest["frozen"] = [
            name for name in base if name != "lm_head.weight" or "score.weight" not in checkpoint.saved
        ]
    has_optimizer = any(checkpoint.folder.glob("optim-*"))  # a model that another run holds on to has none
    manifest |= upgrade_optimizer(checkpoint) if has_optimizer else {"optimizer": {}}
    return manifest | {"format": CHECKPOINT_FORMAT, "state": upgrade_state(manifest["state"], record, run)}


def upgrade_state(state: dict, record: dict, run: Path) -> dict:
    step, settings = state["step"], record["settings"]
    evaluations = {*dict(state["val_losses"]), state.get("evaluated_at", -1)} - {-1}
    is_late = state["seconds"] >= 60 * (settings.get("training.max_minutes") or float("inf"))
    last_step = record.get("last_step", settings.get("training.max_iters"))
    finished = is_late or (step in evaluations if last_step is None else step == last_step)
    return state | {
        "evaluations": sorted({*evaluations, *(earlier for earlier in saved_steps(run) if earlier < step)}),
        "kept": state["earlier_bests"] + [step] * finished,
        "metrics": next((row for row in read_metrics(run / "metrics.jsonl") if row["iter"] == step), {}),
    }


def upgrade_optimizer(checkpoint: Checkpoint) -> dict:
    """As a `state_dict()`, which also gets the optimiser's attributes; and the stored name of each of its tensors."""
    names = {}

    def plain(value: Any, path: str) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "tensor":
            names[path] = content
            return None
        if tag == "dict":
            pairs = [pair["tuple"] for pair in content["list"]]
            return {key: plain(inner, f"{path}/{key}") for key, inner in pairs}
        if tag == "deque":
            return plain(content["list"][0], path)
        return content if tag == "weight" else [plain(item, f"{path}/{index}") for index, item in enumerate(content)]

    tensors = {name: {"tensor": name} for name in read_tensors(checkpoint.files("optim")) if not name.endswith("]")}
    tree: dict = {"state": {}, "param_groups": []}
    groups: dict = {}
    for name, value in (tensors | checkpoint.manifest.get("optimizer", {})).items():
        place, _, key = name.partition("/")
        value = value.get("now", value) if isinstance(value, dict) else value
        if place.startswith("group "):
            if place not in groups:
                groups[place] = len(groups)
                tree["param_groups"].append({"name": group_name(place[6:], checkpoint)})
            tree["param_groups"][groups[place]][key] = plain(value, f"/param_groups/{groups[place]}/{key}")
        elif place == "attribute":
            tree[key] = plain(value, f"/{key}")
        elif place == "state":
            tree["state"][key] = plain(value, f"/state/{key}")
        else:
            tree["state"].setdefault(place, {})[key] = plain(value, f"/state/{name}")
    return {"optimizer": tree, "tensor_names": names}


def group_name(first_weight: str, checkpoint: Checkpoint) -> str:
    if first_weight.startswith("embed_"):
        return "n-grams" if "ngrams" in first_weight else "embeddings"
    if checkpoint.saved[first_weight]().ndim < 2:
        return "vectors"
    return "hidden" if first_weight.startswith("layers.") and ".gate." not in first_weight else "other matrices"
