"""Opening a model folder through transformers, which knows each family's config and how its weights are stored."""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.files import explaining
from engine.trained import TrainedModel
from errors import name_list
from hf.pretrained import stored_tensors
from hf.transformers_model import TransformersModel
from resume import Weights, as_stored
from trainer_config import Architecture
from utils import UserError, require, warn

NOT_CAUSAL = ("cpmant", "prophetnet", "xlm", "xlnet")
UNLIMITED_CONTEXT = 1 << 20  # the context of a model whose config names none
StateDict = Callable[[], dict[str, Tensor]]  # under transformers' names, loaded when first asked for


def quiet_transformers() -> None:
    """No progress bars, and no reports."""
    logging = require("transformers").logging
    logging.disable_progress_bar()
    logging.set_verbosity_error()


def explained(what: str, fix: str = "save it again, or upgrade transformers") -> Any:
    """For a `with`, in which whatever transformers raises becomes one line."""
    quiet_transformers()
    return explaining(f"transformers cannot load {what}", fix)


def is_causal(config: Any) -> bool:
    """AutoModelForCausalLM also loads models in which a token sees those after it."""
    transformers, text = require("transformers"), config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    if config.model_type in NOT_CAUSAL or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return getattr(text, "is_causal", None) is not False


def describe_model(config: Any, name: str, lack: str) -> Architecture:
    """`lack` says why model.py will not do."""
    if not is_causal(config):
        raise UserError(f"{name} is a {config.model_type} model, and no causal language model; choose one")
    with explained(name):
        text = config.get_text_config()
        context = (
            getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or UNLIMITED_CONTEXT
        )
        known: dict = {"vocab_size": text.vocab_size, "block_size": context, "positions": "learned"}
        known["reward_head"] = "SequenceClassification" in str(config.architectures)
        about = {"config": json.loads(json.dumps(config.to_dict())), "lack": lack}
        about["config"].pop("_name_or_path", None)
        model = TransformersModel(Architecture(**known, transformers=about))
    known |= {"n_layer": len(model.layers), "n_embd": model.head_weight.shape[1], "n_head": 1}
    known["tie_embeddings"] = model.head_weight is model.embed_tokens.weight
    about["transposed"] = any(type(part).__name__ == "Conv1D" for part in model.layers.modules())
    return Architecture(**as_stored(known), transformers=about)


def load_whole(folder: Path, auto: str = "AutoModelForCausalLM", optional: str = "", **options: Any) -> Any:
    """No weight may be missing, but for the module named `optional`."""
    with explained(str(folder)), torch.random.fork_rng(devices=[]):
        loader = getattr(require("transformers"), auto).from_pretrained
        model, report = loader(folder, output_loading_info=True, trust_remote_code=False, **options)
    if missing := sorted(key for key in report["missing_keys"] if optional not in key.split(".")):
        raise UserError(f"{folder} has no weight for {name_list(missing)}; its files do not match its config.json")
    if unused := sorted(set(report["unexpected_keys"]) - {"score.weight", "lm_head.weight"}):
        warn(f"{type(model).__name__} has no place for these weights of {folder}: {name_list(unused)}")
    return model


def read_lazily(state: StateDict, names: dict[str, str]) -> Weights:
    """Each reader gives a copy, as a policy and its reference may read the same weight."""

    def read(theirs: str) -> Tensor:
        return state()[theirs].clone()

    return {name: partial(read, theirs) for name, theirs in names.items()}


def open_other_family(name: str, folder: Path, kind: Any, lack: str) -> TrainedModel:
    """Code that comes with the folder is never run."""
    transformers = require("transformers")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UserError(f"{name} is a {kind} model, which transformers {transformers.__version__} lacks; upgrade that")
    with explained(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    arch, tensors = describe_model(config, name, lack), stored_tensors(folder)

    @cache
    def state() -> dict[str, Tensor]:
        return load_whole(folder, optional="lm_head" if arch.reward_head else "").state_dict()

    weights = read_lazily(state, TransformersModel(arch).their_names())
    if arch.reward_head:
        if "score.weight" not in tensors:
            raise UserError(f"{folder} is a classifier without a score.weight; start from its base model")
        weights["score.weight"] = partial(tensors.__getitem__, "score.weight")
    return TrainedModel(name, folder, arch, weights, weights)
