"""A run's LoRA adapter in peft's format, relative to the Hugging Face model at the bottom of its ancestry."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from hf.merging import adapted_layers, plain_adapter
from hf.pretrained import gpt2_name
from storage.download import hub_id
from storage.trained import TrainedModel, is_adapter
from utils import UserError, require


def save_adapter(source: TrainedModel, folder: Path, dtype: torch.dtype) -> str:
    """Adapters trained one upon another (DPO after SFT) add up to one of a higher rank. Returns how to load it."""
    if not (source.adapter and source.config):
        raise UserError(f"{source.name} has no adapter; drop adapter=true")
    peft, gpt2, arch = require("peft"), source.arch.positions == "learned", source.arch
    scale = source.config.adapter.scale
    factors: dict[str, list[tuple[Tensor, Tensor]]] = {}
    run, continued = source, False
    while run.config and run.checkpoint:
        cfg = run.config.adapter
        others = [name for name in run.saved or () if not is_adapter(name) and name != "score.weight"]
        if others or not run.base:
            raise UserError(f"{source.name} differs from any Hub model by more than an adapter; drop adapter=true")
        for layer in [] if continued else adapted_layers(run.adapter):
            a, b = plain_adapter(run.adapter, layer)
            b = b * (cfg.scale / scale)
            if gpt2 and layer[-7:] in (".q_proj", ".k_proj", ".v_proj"):  # GPT-2 has one matrix for all three
                third = "qkv".index(layer[-6])
                b = F.pad(b, (0, 0, third * len(b), (2 - third) * len(b)))
            factors.setdefault(f"transformer.{gpt2_name(layer)}" if gpt2 else f"model.{layer}", []).append((a, b))
        run, continued = run.base, cfg.continue_adapter
    rank = max(sum(len(a) for a, _ in pairs) for pairs in factors.values())
    tensors = {"base_model.model.score.weight": source.unmerged["score.weight"]()} if arch.reward_head else {}
    for layer, pairs in factors.items():
        a, b = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1)
        tensors[f"base_model.model.{layer}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{layer}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    base, revision = hub_id(run.name), None
    if "@" in base and not Path(base).is_dir():
        base, revision = hub_id(base.partition("@")[0]), run.folder.name
    peft.LoraConfig(
        r=rank, lora_alpha=scale * rank, target_modules=sorted({layer.split(".", 3)[3] for layer in factors}),
        fan_in_fan_out=gpt2, base_model_name_or_path=base, revision=revision,
        task_type="SEQ_CLS" if arch.reward_head else "CAUSAL_LM",
    ).save_pretrained(folder)  # fmt: skip
    save_file(
        {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return "peft.PeftModel.from_pretrained(model, {}), on " + base.replace("{", "{{").replace("}", "}}")
