"""Opening an adapter that peft has saved: its base model, with the adapter merged in by peft itself."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from data.hub import read_config
from engine.source import TrainedModel
from errors import name_list
from hf.configs import Unsupported, read_architecture
from hf.lora import peft
from hf.pretrained import copies, read_weights
from hf.transformers_model import TransformersModel
from hf.transformers_source import describe_model, explained, load_whole
from resume import read_tensors
from utils import UserError, require

WHOLE_TABLE = re.compile(r"(embed_tokens|embed_in|word_embeddings|wte|lm_head)(\.base_layer)?\.weight$")
CHANGES_THE_BASE = re.compile("pissa_niter|corda|loftq|lora_ga")  # by chance, or by data
MERGE_IT = "if it can be merged where it was trained, name that model"


def load_base(folder: Path, scores: bool) -> Any:
    if (folder / "modeling_trainlet.py").exists():  # with this checkout's code, not the folder's
        return require("hf.modeling_trainlet:TrainletForCausalLM").from_pretrained(folder, dtype=torch.float32)
    if scores:
        return load_whole(folder, "AutoModelForSequenceClassification", "score", num_labels=1, dtype=torch.float32)
    return load_whole(folder, dtype=torch.float32)


@torch.no_grad()
def merge(folder: Path, model: Any) -> Any:
    saved = read_tensors([folder / "adapter_model.safetensors"])
    for table in filter(WHOLE_TABLE.search, saved):  # an adapter for which tokens were added holds all their rows
        model.resize_token_embeddings(len(saved[table]()), mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    report = adapted.load_adapter(folder, "default", torch_device="cpu")  # only this call tells what it passes over
    if names := report.missing_keys + report.unexpected_keys:
        raise UserError(f"{folder} and its base differ in {name_list(names)}; check its adapter_config.json")
    ids = torch.arange(1, 5)[None]
    before = adapted(ids).logits
    model = adapted.merge_and_unload()
    if not torch.allclose(model(ids).logits, before, rtol=1e-2, atol=1e-2):
        raise UserError(f"peft's merge changes what {folder} computes, as for an adapted tied head; {MERGE_IT}")
    return model


def open_adapter(name: str, folder: Path, base: TrainedModel) -> TrainedModel:
    config = read_config(folder / "adapter_config.json")
    if config.get("layer_replication") or CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))):
        raise UserError(f"{folder} was trained on a base that peft had changed, and cannot make again; {MERGE_IT}")
    quiet = warnings.catch_warnings(action="ignore")
    with explained(f"{folder} into {base.name}", MERGE_IT), quiet, torch.random.fork_rng(devices=[]):
        model = merge(folder, load_base(base.folder, scores=config.get("task_type") == "SEQ_CLS"))
    head = model.get_output_embeddings()
    if head is not None and not head.weight.equal(model.get_input_embeddings().weight):  # the adapter may untie them
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.config.architectures = [type(model).__name__]
    state = copies(model)
    try:
        arch = read_architecture(model.config.to_dict(), folder)
        weights = read_weights(state, arch, base.folder)
    except Unsupported as lack:
        arch = describe_model(model.config, name, str(lack))
        weights = {ours: state[theirs] for ours, theirs in TransformersModel(arch).their_names().items()}
    return TrainedModel(name, folder, arch, weights, weights, base=base, dtype=base.dtype)
