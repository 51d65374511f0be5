"""A model of a family that model.py lacks: transformers' own modules, behind Model's methods.

Its blocks, embedding and head are `layers`, `embed_tokens` and `lm_head`, as in model.py, so that adapters, sharding
and checkpoints need not know the difference. All other weights are under `causal_lm`.
"""

import copy
import inspect
import re
import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from checkpoint import stored_tensors
from model import Model, linear
from sample import left_pad
from trainer_config import Architecture
from utils import UserError, require, say

transformers = require("transformers")

DROPOUT = re.compile(r"(\w+_)?(dropout|pdrop)(_prob|_rate)?")
TEST_LOGITS = (2.0**-20, 2.0**60, 1.0, -4.0, 16.0)  # one too small for a cap to show, one beyond any, and three more
CALL_COST = 64  # one more call of the model takes about as long as this many tokens of padding
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def their_config(arch: Any) -> Any:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(arch.transformers["config"]))
    config.get_text_config().vocab_size = arch.vocab_size
    return config


def blank_from_config(auto: str, config: Any) -> Any:
    """What that Auto class builds. Its matrices take no memory until they are given values."""
    with require("transformers.initialization").no_init_weights():
        model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
    model.tie_weights()
    return model


def dropout_rates(text: Any) -> dict:
    return {key: rate for key, rate in text.to_dict().items() if DROPOUT.fullmatch(key) and type(rate) in (int, float)}


def blank_causal_lm(arch: Any) -> Any:
    config = their_config(arch)
    text = config.get_text_config()
    if arch.dropout != arch.transformers.get("own_dropout"):  # which stands for the family's several rates
        text.update(dict.fromkeys(dropout_rates(text), arch.dropout))
    text.layerdrop, text.output_router_logits = 0.0, False  # ranks must run the same blocks; no router loss is read
    model = blank_from_config("AutoModelForCausalLM", config)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and model.get_input_embeddings() not in part.modules():
            part.requires_grad_(False)  # a tower for images or sound, which no text reaches
    return model


def n_trained(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


class TheirCache:
    """The family's own cache. Indexing keeps those rows, as with the tensors that it lies among."""

    held: Any = None
    seen = 0

    def __getitem__(self, rows: Tensor) -> "TheirCache":
        self.held.reorder_cache(rows)
        return self


class TransformersModel(Model):
    """It is always built blank. Only `forward` is model.py's, so edits to the other parts there do not reach it."""

    def __init__(self, arch: Architecture) -> None:
        nn.Module.__init__(self)
        causal_lm = blank_causal_lm(arch)
        head = causal_lm.get_output_embeddings()
        self.arch = arch
        self.embed_tokens = causal_lm.get_input_embeddings()
        self.embed_ngrams = self.vision = None
        self.layers = max((part for part in causal_lm.modules() if isinstance(part, nn.ModuleList)), key=n_trained)
        self.lm_head: nn.Linear = head
        self.score = linear(arch, head.in_features, 1, name="score") if arch.reward_head else None
        if arch.reward_head:  # the head is never multiplied by, and needs no weights of its own
            head.weight = self.embed_tokens.weight
            head.register_parameter("bias", None)
        self.causal_lm = causal_lm  # last, so that the weights above keep their short names
        self.takes = inspect.signature(causal_lm.forward).parameters
        self.cache_works: dict[bool, bool] = {}  # by whether rows are padded
        self.scale_and_cap: tuple[float, float | None] | None = None  # known after the first call
        self.train()

    def their_names(self) -> dict[str, str]:
        """For each weight and buffer, by its name here, its name in transformers."""
        theirs = {id(tensor): name for name, tensor in reversed(self.causal_lm.state_dict(keep_vars=True).items())}
        return {name: theirs.get(id(tensor), name) for name, tensor in stored_tensors(self).items()}

    def multiplied_params(self) -> int:
        """Experts lie in tensors of three dimensions, of which a token uses its share."""
        chosen = getattr(self.causal_lm.config.get_text_config(), "num_experts_per_tok", 0)
        total = self.head_weight.numel()
        for name, weight in self.layers.named_parameters():
            is_routed = chosen and weight.ndim == 3 and "expert" in name
            total += weight.numel() // len(weight) * chosen if is_routed else weight.numel()
        return total

    def run(self, ids: Tensor, use_cache: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        """What the head is given, and the model's own output. TEST_LOGITS take the place of the head's product."""
        given = []

        def fake_head(hidden: Tensor) -> Tensor:
            given.append(hidden)
            return torch.tensor([[TEST_LOGITS]], device=hidden.device)

        with patch.object(self.lm_head, "forward", fake_head):
            output = self.causal_lm(input_ids=ids, return_dict=True, use_cache=use_cache, **inputs)
        if self.scale_and_cap is None:
            self.measure_scale_and_cap(output.logits.flatten().float())
        return given[0], output

    def measure_scale_and_cap(self, logits: Tensor) -> None:
        """Some families scale the head's product, or cap it. `logits` are what this one makes of TEST_LOGITS."""
        if len(logits) == len(TEST_LOGITS):
            small, huge = logits[:2].tolist()
            self.scale_and_cap = (small / TEST_LOGITS[0], huge if huge < TEST_LOGITS[1] ** 0.5 else None)
            if torch.allclose(self.scaled_and_capped(logits.new_tensor(TEST_LOGITS)), logits, rtol=1e-5):
                return
        raise UserError("this family does more to its head's product than scale and cap it; choose another model")

    def scaled_and_capped(self, product: Tensor) -> Tensor:
        scale, cap = self.scale_and_cap or (1.0, None)
        logits = product if scale == 1 else product * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.scaled_and_capped(self.lm_head(hidden))

    def documents_apart(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Each document gets a row of its own, padded on the right. No family needs a mask for that.

        They run in groups, longest first. A group ends where a new one spares more padding than its call costs.
        """
        starts = (positions.flatten() == 0).nonzero()[:, 0]
        lengths = starts.diff(append=starts.new_tensor([ids.numel()]))
        is_sharded = hasattr(self, "reshard")  # then every rank must run each block equally often
        left = torch.arange(len(starts)) if is_sharded else lengths.argsort(descending=True, stable=True)
        states, places = [], []
        while len(left):
            longest = int(lengths[left].max())
            group = left if is_sharded else left[lengths[left] >= 0.8 * longest - CALL_COST / len(left)]
            left = left[len(group) :]
            offsets = torch.arange(longest, device=ids.device)
            real = offsets < lengths[group, None]
            index = starts[group, None] + offsets * real
            states.append(self.run(ids.flatten()[index])[0][real])
            places.append(index[real])
        return torch.cat(states)[torch.cat(places).argsort()].unflatten(0, ids.shape)

    def cached(self, ids: Tensor, positions: Any, cache: TheirCache) -> Tensor:
        """The states of `ids`, which `cache` then holds too."""
        name = next(name for name in CACHE_NAMES if name in self.takes)
        inputs = {name: cache.held}
        cache.seen += ids.shape[1]
        if positions is not None:
            from_the_end = torch.arange(cache.seen, device=ids.device).flip(0)
            inputs["attention_mask"] = (from_the_end <= positions[:, -1:]).long()
            if "position_ids" in self.takes:
                inputs["position_ids"] = positions
        hidden, output = self.run(ids, use_cache=True, **inputs)
        cache.held = output[name]
        return hidden

    def try_cache(self, device: torch.device, padded: bool) -> bool:
        """Some families' caches mistake padding on the left, or cannot drop a row. So do what generation does."""
        ids, positions = left_pad([range(10, 19), range(25 if padded else 19, 28)], device)
        ids %= self.arch.vocab_size
        rows, cache = ids.new_tensor([1, 1, 0]), TheirCache()
        expected = self.documents_apart(ids, positions)[rows, -1:].float()
        tolerance = 0.1 if torch.is_autocast_enabled(device.type) else 1e-3
        with suppress(Exception):  # each family fails in its own way
            self.cached(ids[:, :-1], positions[:, :-1] if padded else None, cache)
            found = self.cached(ids[rows, -1:], positions[rows, -1:] if padded else None, cache[rows])
            if torch.dist(found, expected) <= tolerance * expected.norm():
                return True
        say("note: this family's cache gives other results here, so it generates slowly, without", sys.stderr)
        return False

    def features(self, ids: Tensor, positions: Any = None, cache: Any = None, images: Any = None) -> tuple:
        if cache is None and positions is None:
            return self.run(ids)[0], []
        if cache is None:
            return self.documents_apart(ids, positions.expand_as(ids)), []
        past, padded = cache[0], positions is not None  # in generation, only rows that are padded come with positions
        if padded not in self.cache_works:
            self.cache_works[padded] = self.try_cache(ids.device, padded)
        if self.cache_works[padded]:
            return self.cached(ids, positions, past.setdefault("theirs", TheirCache())), []
        text = past["ids"] = torch.cat((past.get("ids", ids[:, :0]), ids), 1)
        if padded:
            positions = past["positions"] = torch.cat((past.get("positions", ids[:, :0]), positions), 1)
        return self.features(text, positions)[0][:, -ids.shape[1] :], []
