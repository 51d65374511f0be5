"""Tokens that a chat template writes and the base model never learnt, such as a base model's <|im_end|>.

LoRA leaves the embedding and the head frozen, so the model could neither tell such tokens apart nor stop on one.
The adapter therefore also trains a change to their rows, and to no others.
"""

from contextlib import ContextDecorator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data.tokenizer import Tokenizer
from data.vocabulary import model_tokenizer
from engine.source import TrainedModel
from errors import name_list
from hf.freezing import inside
from hf.merging import TOKEN_ROWS
from resume import Weights
from trainer_config import TrainerConfig
from utils import say, warn

# Ids that never occur get the same gradients, and their rows of the head end up alike: in SmolLM2-135M at a cosine of
# 0.999 and more, where the special tokens that it was trained on stay under 0.95.
DUPLICATE_COSINE = 0.99


def looks_untrained(head: Tensor, ids: list[int]) -> Tensor:
    """For each, whether its row is zero, or all but that of another id."""
    mean = head[:: len(head) // 4096 + 1].float().mean(0)
    mine = F.normalize(head[ids] - mean)
    cosines = torch.cat([F.normalize(part - mean) @ mine.T for part in head.split(8192)])
    return ((cosines > DUPLICATE_COSINE).sum(0) > 1) | ~head[ids].any(1)


def tokens_to_train(start: TrainedModel, tokenizer: Tokenizer, config: TrainerConfig) -> list[int]:
    """Of the template's tokens, those that the base's own template lacks, and those that look untrained.

    For a new run on conversations, which leaves most of `start` frozen. Says which they are.
    """
    if config.continue_adapter:
        return start.arch.new_tokens
    tables = [name for name in ("embed_tokens", "lm_head") if f"{name}.weight" in start.weights]
    are_trained = config.add_tokens or all(inside(f"{name}.weight", config.train_modules) for name in tables)
    if are_trained or config.freeze_decoder:
        return []
    head = start.weights[f"{tables[-1]}.weight"]()
    ours = tokenizer.spec["chat_template"] + tokenizer.end_token
    theirs = model_tokenizer(start.name, start.folder, config.cache_dir).spec.get("chat_template") or ""
    usual = (tokenizer.end_token, tokenizer.spec.get("begin"))
    # A table that grows for a new id is trained whole.
    written = {name: id for name, id in tokenizer.named_tokens.items() if name in ours and id < len(head)}
    untrained = zip(written, looks_untrained(head, list(written.values())), strict=True)
    names = [name for name, looks_so in untrained if looks_so or not (name in theirs or name in usual)]
    problem = f"{start.name} has not learnt {name_list(names)}"
    if names and config.lora_rank:
        say(f"{problem}, so the adapter also trains their rows")
        return sorted(written[name] for name in names)
    if names:
        warn(f"{problem}, whose rows are frozen; set train_modules={','.join(tables)}")
    return []


class AddRows(TorchFunctionMode, ContextDecorator):
    """Follows each use of a table, so the change comes before any scale or cap, just as when it is merged."""

    def __init__(self, model: Any) -> None:
        self.model = model  # its weights are looked up at each use, as FSDP swaps them
        self.ids = torch.tensor(model.arch.new_tokens, device=model.head_weight.device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (F.embedding, F.linear):
            return result
        for table, change in self.model.new_tokens.lora_rows.items():
            if args[1] is getattr(self.model, table).weight:
                if func is F.linear:
                    return result.index_add(-1, self.ids, F.linear(args[0], change).to(result.dtype))
                return result + ((args[0][..., None] == self.ids).to(change.dtype) @ change).to(result.dtype)
        return result


def add_token_rows(model: Any, saved: Weights) -> None:
    """For each table, what is added to the rows of the architecture's `new_tokens`."""
    rows, is_tied = nn.ParameterDict(), model.head_weight is model.embed_tokens.weight
    for table in ["embed_tokens"] if is_tied else ["embed_tokens", "lm_head"]:
        rows[table] = torch.zeros_like(getattr(model, table).weight[model.arch.new_tokens])
        if TOKEN_ROWS + table in saved:
            rows[table].data.copy_(saved[TOKEN_ROWS + table]())
    model.new_tokens = nn.ModuleDict({"lora_rows": rows})
    with_rows = AddRows(model)
    model.logits = with_rows(model.logits)
    if model.arch.transformers:
        model.embed_tokens.forward = with_rows(model.embed_tokens.forward)
    else:
        model.embed = with_rows(model.embed)
