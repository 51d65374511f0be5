"""Tokens that a chat template writes and the base model never learnt, such as a base model's <|im_end|>.

LoRA leaves the embedding and the head frozen, so the model could neither tell such tokens apart nor stop on one.
The adapter therefore also trains a change to their rows, and to no others.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data.tokenizer import Tokenizer
from data.vocabulary import model_tokenizer
from engine.trained import TrainedModel
from errors import name_list
from hf.freezing import inside
from hf.merging import TOKEN_ROWS
from model import Model
from resume import Weights
from trainer_config import TrainerConfig
from utils import say, warn

# Ids that never occur get the same gradients, and their rows of the head end up alike: in SmolLM2-135M at a cosine of
# 0.999 and more, where the special tokens that it was trained on stay under 0.95.
DUPLICATE_COSINE = 0.99


def look_untrained(head: Tensor, ids: list[int]) -> list[int]:
    """Those whose row is zero, or all but that of another id."""
    mean = head[:: len(head) // 4096 + 1].float().mean(0)
    mine = F.normalize(head[ids].float() - mean, dim=1)
    duplicates = torch.zeros(len(ids))
    for part in head.split(8192):
        duplicates += (mine @ F.normalize(part.float() - mean, dim=1).T > DUPLICATE_COSINE).sum(1)
    return [id for id, count in zip(ids, duplicates.tolist(), strict=True) if count > 1 or not head[id].any()]


def never_learnt(start: TrainedModel, tokenizer: Tokenizer, cache_dir: str | None) -> dict[str, int]:
    """Of the template's tokens, those that the base's own template lacks, and those that look untrained."""
    template = tokenizer.spec["chat_template"]
    usual = (tokenizer.end_token, tokenizer.spec.get("begin"))
    written = {name: id for name, id in tokenizer.named_tokens.items() if name in template or name == usual[0]}
    theirs = model_tokenizer(start.name, start.folder, cache_dir).spec.get("chat_template") or ""
    untrained = {id for name, id in written.items() if name not in theirs and name not in usual}
    head = start.weights.get("lm_head.weight", start.weights["embed_tokens.weight"])()
    written = {name: id for name, id in written.items() if id < len(head)}  # a table that grows is trained whole
    untrained |= set(look_untrained(head, list(written.values())))
    return {name: id for name, id in written.items() if id in untrained}


def tokens_to_train(start: TrainedModel, tokenizer: Tokenizer, config: TrainerConfig) -> list[int]:
    """For a new run on conversations, which leaves most of `start` frozen. Says which they are."""
    cfg = config.adapter
    if cfg.continue_adapter:
        return start.arch.new_tokens
    tables = [name for name in ("embed_tokens", "lm_head") if f"{name}.weight" in start.weights]
    if (
        config.data.add_tokens
        or cfg.freeze_decoder
        or all(inside(f"{name}.weight", cfg.train_modules) for name in tables)
    ):
        return []
    tokens = never_learnt(start, tokenizer, config.outputs.cache_dir)
    if not tokens:
        return []
    problem = f"{start.name} has not learnt {name_list(list(tokens))}"
    if not cfg.lora_rank:
        warn(f"{problem}, whose rows are frozen; set train_modules={','.join(tables)}")
        return []
    say(f"{problem}, so the adapter also trains their rows")
    return sorted(tokens.values())


class TokenRows(nn.Module):
    """For each table, what is added to the rows of `ids`."""

    def __init__(self, ids: list[int], tables: dict) -> None:
        super().__init__()
        self.tables = tables  # the modules, whose `weight` FSDP swaps
        self.lora_rows = nn.ParameterDict()
        for name, table in tables.items():
            self.lora_rows[name] = nn.Parameter(table.weight.new_zeros(len(ids), table.weight.shape[1]))
        self.ids = torch.tensor(ids, device=tables["embed_tokens"].weight.device)

    def added_in(self, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def changed(*inputs: Any) -> Tensor:
            with AddRows(self):
                return method(*inputs)

        return changed


class AddRows(TorchFunctionMode):
    """Follows each use of a table, so the change comes before any scale or cap, just as when it is merged."""

    def __init__(self, rows: TokenRows) -> None:
        super().__init__()
        self.ids = rows.ids
        self.changes = {id(table.weight): rows.lora_rows[name] for name, table in rows.tables.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (F.embedding, F.linear) or id(args[1]) not in self.changes:
            return result
        change = self.changes[id(args[1])]
        if func is F.linear:
            return result.index_add(-1, self.ids, F.linear(args[0], change).to(result.dtype))
        return result + ((args[0][..., None] == self.ids).to(change.dtype) @ change).to(result.dtype)


def add_token_rows(model: Model, saved: Weights) -> None:
    tables: dict = {"embed_tokens": model.embed_tokens}
    if model.head_weight is not model.embed_tokens.weight:
        tables["lm_head"] = model.lm_head
    rows = model.new_tokens = TokenRows(model.arch.new_tokens, tables)
    for name, change in rows.lora_rows.items():
        if TOKEN_ROWS + name in saved:
            change.data.copy_(saved[TOKEN_ROWS + name]())
    embedder, method = (model.embed_tokens, "forward") if model.arch.transformers else (model, "embed")
    for owner, name in ((embedder, method), (model, "logits")):
        setattr(owner, name, rows.added_in(getattr(owner, name)))
