"""A run's LoRA adapter in peft's format, relative to the Hugging Face model at the bottom of its ancestry."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from data.hub import hub_id
from engine.source import lora_scale
from hf.lora import peft
from hf.merging import adapted_layers, adapted_tables, is_transposed, plain_adapter
from hf.pretrained import GPT2_NAMES, renamed
from hf.transformers_model import TransformersModel
from utils import UserError

FUSED_QKV = ("q_proj", "k_proj", "v_proj")  # in one matrix of GPT-2's


def ancestry(run: Any) -> tuple[list, Any]:
    """The runs whose adapters add up to `run`, and the model under them."""
    refusal = UserError(f"{run.name} differs from any Hub model by more than its own adapter; drop adapter=true")
    runs, continued = [], False
    while run.base and run.config:
        # Buffers are saved too, though they stay as they were.
        for name in run.checkpoint.saved.keys() - {*run.adapter, "score.weight"}:
            ours, theirs = run.unmerged.get(name), run.base.weights.get(name)
            if not (ours and theirs and ours().float().equal(theirs().float())):
                raise refusal
        if not continued:
            runs.append(run)
        continued, run = run.config.continue_adapter, run.base
    if run.base or run.config:  # an adapter of peft's, or a run that trained everything
        raise refusal
    return runs, run


def save_adapter(source: Any, folder: Path, dtype: torch.dtype) -> None:
    """Adapters trained one upon another (DPO after SFT) add up to one of a higher rank."""
    arch, scale = source.arch, lora_scale(source.config.adapter)
    if arch.n_expert and any(".experts." in name for name in source.adapter):
        raise UserError("peft has no place for an adapter on each expert; drop adapter=true, or name target_modules")
    runs, bottom = ancestry(source)
    family_names = TransformersModel(arch).their_names() if arch.transformers else {}
    is_gpt2 = arch.positions == "learned" and not family_names

    def name_in_base(layer: str) -> str:
        if family_names:
            return family_names[f"{layer}.weight"].removesuffix(".weight")
        if layer == "lm_head":
            return layer
        return f"transformer.{renamed(layer, GPT2_NAMES)}" if is_gpt2 else f"model.{layer}"

    downs, ups = defaultdict(list), defaultdict(list)  # the As and the Bs of each of the base's layers
    for run in runs:
        for layer in adapted_layers(run.adapter):
            a, b = plain_adapter(run.adapter, layer)
            if is_gpt2 and layer.endswith(FUSED_QKV):
                b = torch.cat([b * layer.endswith(part) for part in FUSED_QKV])
            downs[name_in_base(layer)].append(a)
            ups[name_in_base(layer)].append(b * (lora_scale(run.config.adapter) / scale))
    rank = max(sum(map(len, parts)) for parts in downs.values())
    tensors = {"score.weight": source.unmerged["score.weight"]()} if arch.reward_head else {}
    for layer in downs:  # zeros bring all to one rank
        a, b = torch.cat(downs[layer]), torch.cat(ups[layer], 1)
        tensors[f"{layer}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"{layer}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    ids = sorted({id for run in runs for id in run.arch.new_tokens})
    tables = {table for run in runs for table in adapted_tables(run.adapter) if f"{table}.weight" in source.weights}
    for table in tables:  # peft keeps the rows themselves, not their change
        tensors[f"{name_in_base(table)}.token_adapter.trainable_tokens_delta"] = source.weights[f"{table}.weight"]()[
            ids
        ]
    is_pinned = "@" in bottom.name and not Path(bottom.name).is_dir()
    peft.LoraConfig(
        r=rank,
        lora_alpha=scale * rank,
        target_modules=sorted(downs if family_names else {layer.split(".", 3)[3] for layer in downs}),
        trainable_token_indices={name_in_base(table): ids for table in sorted(tables)} or None,
        fan_in_fan_out=is_gpt2 or is_transposed(arch),
        base_model_name_or_path=hub_id(bottom.name.partition("@")[0] if is_pinned else bottom.name),
        revision=bottom.folder.name if is_pinned else None,
        task_type="SEQ_CLS" if arch.reward_head else "CAUSAL_LM",
    ).save_pretrained(folder)
    tensors = {f"base_model.model.{name}": tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
