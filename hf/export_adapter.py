"""A run's LoRA adapter in peft's format, relative to the Hugging Face model at the bottom of its ancestry."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from data.hub import hub_id
from engine.trained import TrainedModel, lora_scale
from hf.export_model import own_classifier
from hf.merging import adapted_layers, adapted_tables, is_transposed, plain_adapter
from hf.pretrained import gpt2_name
from hf.transformers_model import TransformersModel, their_config
from resume import is_adapter
from trainer_config import Architecture
from utils import UserError, require

FUSED_QKV = ("q_proj", "k_proj", "v_proj")  # in one matrix of GPT-2's
PEFT_PREFIX = "base_model.model."  # before each name in an adapter's file


def is_gpt2(arch: Architecture) -> bool:
    return arch.positions == "learned" and not arch.transformers


def layer_namer(arch: Architecture) -> Callable[[str], str]:
    """From a layer's name here to its name in the base's class."""
    if arch.transformers:
        names = TransformersModel(arch).their_names()
        return lambda layer: names[f"{layer}.weight"].removesuffix(".weight")
    if is_gpt2(arch):
        return lambda layer: layer if layer == "lm_head" else f"transformer.{gpt2_name(layer)}"
    return lambda layer: layer if layer == "lm_head" else f"model.{layer}"


def is_changed(name: str, run: TrainedModel, base: TrainedModel) -> bool:
    """Whether a saved tensor is something that no adapter holds. Buffers are saved though they stay as they were."""
    if is_adapter(name) or name == "score.weight":
        return False
    ours, theirs = run.unmerged.get(name), base.weights.get(name)
    return not (ours and theirs and ours().float().equal(theirs().float()))


def ancestry(source: TrainedModel) -> tuple[list[TrainedModel], TrainedModel]:
    """The runs whose adapters add up to `source`, and the model under them."""
    runs, run, continued = [], source, False
    refusal = UserError(f"{source.name} differs from any Hub model by more than its own adapter; drop adapter=true")
    while run.config and run.opened:
        if not run.base or any(is_changed(name, run, run.base) for name in run.opened.saved):
            raise refusal
        if not continued:
            runs.append(run)
        continued, run = run.config.adapter.continue_adapter, run.base
    if run.base:  # an adapter of peft's
        raise refusal
    return runs, run


def joined_factors(runs: list[TrainedModel], scale: float, name_of: Callable[[str], str]) -> dict[str, list[Tensor]]:
    """A and B of each layer, of one rank for all."""
    factors: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for run in runs:
        assert run.config is not None
        for layer in adapted_layers(run.adapter):
            a, b = plain_adapter(run.adapter, layer)
            b = b * (lora_scale(run.config.adapter) / scale)
            leaf = layer.rpartition(".")[2]
            if is_gpt2(run.arch) and leaf in FUSED_QKV:
                third = FUSED_QKV.index(leaf)
                b = F.pad(b, (0, 0, third * len(b), (2 - third) * len(b)))
            factors.setdefault(name_of(layer), []).append((a, b))
    rank = max(sum(len(a) for a, _ in pairs) for pairs in factors.values())
    joined = {}
    for layer, pairs in factors.items():
        a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1)
        joined[layer] = [F.pad(a, (0, 0, 0, rank - len(a))), F.pad(b, (0, rank - len(a)))]
    return joined


def save_adapter(source: TrainedModel, folder: Path, dtype: torch.dtype) -> str:
    """Adapters trained one upon another (DPO after SFT) add up to one of a higher rank. Returns the base's name."""
    assert source.config is not None
    arch, scale = source.arch, lora_scale(source.config.adapter)
    if arch.transformers and arch.reward_head and not own_classifier(their_config(arch)):
        raise UserError("transformers has no classifier for the adapter to go onto; drop adapter=true")
    if arch.n_expert and any(".experts." in layer for layer in adapted_layers(source.adapter)):
        raise UserError("peft has no place for an adapter on each expert; drop adapter=true, or name target_modules")
    runs, bottom = ancestry(source)
    name_of = layer_namer(arch)
    factors = joined_factors(runs, scale, name_of)
    tensors = {"score.weight": source.unmerged["score.weight"]()} if arch.reward_head else {}
    for layer, (a, b) in factors.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    ids = sorted({id for run in runs for id in run.arch.new_tokens})
    tables = {table for run in runs for table in adapted_tables(run.adapter) if f"{table}.weight" in source.weights}
    for table in tables:  # peft keeps the rows themselves, not their change
        tensors[f"{name_of(table)}.token_adapter.trainable_tokens_delta"] = source.weights[f"{table}.weight"]()[ids]
    base, revision = hub_id(bottom.name), None
    if "@" in base and not Path(base).is_dir():
        base, revision = hub_id(base.partition("@")[0]), bottom.folder.name
    rank = len(next(iter(factors.values()))[0])
    require("peft").LoraConfig(
        r=rank,
        lora_alpha=scale * rank,
        target_modules=sorted(factors if arch.transformers else {layer.split(".", 3)[3] for layer in factors}),
        trainable_token_indices=dict.fromkeys(map(name_of, sorted(tables)), ids) or None,
        fan_in_fan_out=is_gpt2(arch) or is_transposed(arch),
        base_model_name_or_path=base,
        revision=revision,
        task_type="SEQ_CLS" if arch.reward_head else "CAUSAL_LM",
    ).save_pretrained(folder)
    tensors = {PEFT_PREFIX + name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return base
