"""Opening a language model or an image encoder through transformers, which knows each family's config and weights."""

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from data.files import explaining
from data.hub import hub_folder, read_config
from errors import name_list
from hf.transformers_model import TransformersModel, dropout_rates, transformers
from resume import Weights, as_stored, but_for
from trainer_config import Architecture
from utils import UserError, warn

NOT_CAUSAL = ("cpmant", "prophetnet", "xlm", "xlnet")
UNLIMITED_CONTEXT = 1 << 20  # the context of a model whose config names none


def quiet_transformers() -> None:
    """No progress bars, and no reports."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()


def explained(what: object, fix: str = "save it again, or upgrade transformers") -> Any:
    """For a `with`, in which whatever transformers raises becomes one line."""
    quiet_transformers()
    return explaining(f"transformers cannot load {what}", fix)


def is_causal(config: Any) -> bool:
    """AutoModelForCausalLM also loads models in which a token sees those after it."""
    text = config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    if config.model_type in NOT_CAUSAL or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return getattr(config, "is_decoder", False)
    return getattr(text, "is_causal", None) is not False


def describe_model(config: Any, name: str, lack: str) -> Architecture:
    """`lack` says why model.py will not do."""
    if not is_causal(config):
        raise UserError(f"{name} is a {config.model_type} model, and no causal language model; choose one")
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    known: dict = {"vocab_size": text.vocab_size, "block_size": context or UNLIMITED_CONTEXT}
    known["reward_head"] = "SequenceClassification" in str(config.architectures)
    about = {"config": json.loads(json.dumps(config.to_dict())), "lack": lack}
    about["config"].pop("_name_or_path", None)
    model = TransformersModel(Architecture(**known, transformers=about))
    known |= {"n_layer": len(model.layers), "n_embd": model.head_weight.shape[1], "n_head": 1, "positions": "learned"}
    known["tie_embeddings"] = model.head_weight is model.embed_tokens.weight
    about["transposed"] = any(isinstance(part, transformers.Conv1D) for part in model.layers.modules())
    known["dropout"] = about["own_dropout"] = max(dropout_rates(text).values(), default=0.0)
    return Architecture(**as_stored(known), transformers=about)


def describe_folder(name: str, folder: Path, kind: str, lack: str) -> Architecture:
    """Code that comes with the folder is never run."""
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(f"{name} is a {kind} model, which transformers {transformers.__version__} lacks; upgrade that")
    with explained(name):
        return describe_model(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False), name, lack)


def load_whole(folder: Path, auto: str = "AutoModelForCausalLM", optional: str = "", **options: Any) -> Any:
    """No weight may be missing, but for the module named `optional`."""
    with explained(folder), torch.random.fork_rng(devices=[]):
        loader = getattr(transformers, auto).from_pretrained
        model, report = loader(folder, output_loading_info=True, trust_remote_code=False, **options)
    if missing := [key for key in report["missing_keys"] if optional not in key.split(".")]:
        raise UserError(f"{folder} has no weight for {name_list(missing)}; its files do not match its config.json")
    if unused := set(report["unexpected_keys"]) - {"score.weight", "lm_head.weight"}:
        warn(f"{type(model).__name__} has no place for these weights of {folder}: {name_list(unused)}")
    return model


def family_weights(stored: Weights, arch: Architecture, folder: Path) -> Weights:
    """The model is loaded when the first is read. Each is a copy, as a policy and its reference may both read it."""
    if arch.reward_head and "score.weight" not in stored:
        raise UserError(f"{folder} is a classifier without a score.weight; start from its base model")

    @cache
    def state() -> dict:
        return load_whole(folder, optional="lm_head" if arch.reward_head else "").state_dict()

    def read(name: str) -> torch.Tensor:
        return stored[name]() if name == "score.weight" else state()[name].clone()

    return {ours: partial(read, theirs) for ours, theirs in TransformersModel(arch).their_names().items()}


def describe_encoder(name: str, image_size: int) -> dict:
    """For `Architecture.vision`: its config, and how its input is normalised."""
    folder = hub_folder(name)
    whole = transformers.AutoConfig.from_pretrained(folder)
    config = json.loads(json.dumps(getattr(whole, "vision_config", whole).to_dict()))
    if config["model_type"] not in ("dinov2", "vit", "clip_vision_model", "siglip_vision_model"):
        raise UserError(f"vision_encoder={name} is a {config['model_type']}; use a DINOv2, ViT, CLIP or SigLIP model")
    if config["model_type"] != "dinov2" and image_size != config["image_size"]:
        raise UserError(f"{name} takes one size of image; set image_size={config['image_size']}")
    if image_size % config["patch_size"]:
        raise UserError(f"image_size={image_size} must be a multiple of {name}'s patch size, {config['patch_size']}")
    config = but_for(config, ("_name_or_path", "id2label", "label2id"))
    processing = read_config(folder / "preprocessor_config.json")
    return {"config": config, "mean": processing["image_mean"], "std": processing["image_std"]}


def encoder_weights(name: str) -> Weights:
    encoder = transformers.AutoModel.from_pretrained(hub_folder(name))
    if hasattr(encoder.config, "vision_config"):  # it has a text tower too
        encoder = encoder.vision_model
    return {f"vision.encoder.{key}": tensor.detach for key, tensor in encoder.state_dict().items()}
