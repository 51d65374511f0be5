"""Opening an adapter that peft has saved: its base model, with the adapter merged in by peft itself."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from data.hub import read_config
from engine.trained import TrainedModel
from errors import name_list
from hf.configs import Unsupported, read_architecture
from hf.pretrained import read_weights
from hf.transformers_model import TransformersModel
from hf.transformers_source import describe_model, explained, load_whole, read_lazily
from resume import Tensors
from utils import UserError, require

WEIGHTS = "adapter_model.safetensors"
WHOLE_TABLE = re.compile(r"(embed\w*|wte|lm_head)(\.base_layer)?\.(weight|bias)$")  # saved beside an adapter
CHANGES_THE_BASE = re.compile("pissa_niter|corda|loftq|lora_ga")  # by chance, or by data
MERGE_IT = "merge it where it was trained, and name that model"


def load_base(base: TrainedModel, scores: bool) -> Any:
    if (base.folder / "modeling_trainlet.py").exists():  # with this checkout's code, not the folder's
        from hf.modeling_trainlet import TrainletForCausalLM

        return TrainletForCausalLM.from_pretrained(base.folder, dtype=torch.float32)
    if scores:
        auto = "AutoModelForSequenceClassification"
        return load_whole(base.folder, auto, optional="score", num_labels=1, dtype=torch.float32)
    return load_whole(base.folder, dtype=torch.float32)


def resize_embeddings(model: Any, saved: Tensors) -> None:
    """An adapter for which tokens were added holds the whole embedding."""
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    for key in (f"base_model.model.{path}.weight", f"base_model.model.{path}.base_layer.weight"):
        if key in saved and len(saved[key]) != len(table.weight):
            model.resize_token_embeddings(len(saved[key]), mean_resizing=False)


def require_fit(adapted: Any, saved: Tensors, where: str) -> None:
    """peft itself passes over weights that are missing or left over."""
    needed = set(require("peft").get_peft_model_state_dict(adapted, save_embedding_layers=False))
    if missing := needed - set(saved):
        raise UserError(f"{where}: it lacks {name_list(missing)}; check its adapter_config.json")
    known = needed | set(adapted.state_dict())
    if extra := [name for name in saved if name not in known and not WHOLE_TABLE.search(name)]:
        raise UserError(f"{where}: there is no place for {name_list(extra)}; check its adapter_config.json")


@torch.no_grad()
def merged_model(folder: Path, base: TrainedModel, scores: bool) -> Any:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    peft, saved, where = require("peft"), Tensors([folder / WEIGHTS]), f"{folder} does not fit {base.name}"
    model = load_base(base, scores)
    quiet = warnings.catch_warnings(action="ignore")
    with explained(f"{folder} into {base.name}", MERGE_IT), quiet, torch.random.fork_rng(devices=[]):
        resize_embeddings(model, saved)
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        if adapted.active_peft_config.is_prompt_learning:
            raise UserError(f"{folder} is a learnt prompt, which no weights can hold; name a LoRA adapter")
        require_fit(adapted, saved, where)
        ids = torch.arange(1, 5)[None]
        before = adapted(ids).logits
        model = adapted.merge_and_unload()
        if not torch.allclose(model(ids).logits, before, rtol=1e-2, atol=1e-2):
            raise UserError(f"peft's merge changes what {folder} computes, as for an adapted tied head; {MERGE_IT}")
    return model


def open_adapter(name: str, folder: Path, base: TrainedModel) -> TrainedModel:
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} lacks {WEIGHTS}; trainlet reads safetensors, which save_pretrained writes")
    config = read_config(folder / "adapter_config.json")
    if config.get("layer_replication") or CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))):
        raise UserError(f"{folder} was trained on a base that peft had changed, and cannot make again; {MERGE_IT}")
    scores = config.get("task_type") == "SEQ_CLS"
    model = merged_model(folder, base, scores)
    state = model.state_dict()
    if (base.folder / "modeling_trainlet.py").exists():
        weights = read_lazily(lambda: state, {key.removeprefix("model."): key for key in state})
        return TrainedModel(name, folder, base.arch, weights, weights, base=base)
    head = model.get_output_embeddings()
    if head is not None and not head.weight.equal(model.get_input_embeddings().weight):  # the adapter may untie them
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.config.architectures = [type(model).__name__]
    try:
        arch = read_architecture(model.config.to_dict(), folder)
        weights = read_weights(state, arch, folder)
    except Unsupported as lack:
        arch = describe_model(model.config, name, str(lack))
        names = TransformersModel(arch).their_names() | ({"score.weight": "score.weight"} if scores else {})
        weights = read_lazily(lambda: state, names)
    return TrainedModel(name, folder, arch, weights, weights, base=base)
