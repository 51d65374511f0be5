"""A pretrained image encoder from transformers: what it is, and its weights."""

import json

from data.hub import hub_folder, read_config
from resume import Weights
from utils import UserError, require


def describe_encoder(name: str, image_size: int) -> dict:
    """For `Architecture.vision`: its config, and how its input is normalised."""
    folder = hub_folder(name)
    whole = require("transformers").AutoConfig.from_pretrained(folder)
    config = json.loads(json.dumps(getattr(whole, "vision_config", whole).to_dict()))
    if config["model_type"] not in ("dinov2", "vit", "clip_vision_model", "siglip_vision_model"):
        raise UserError(f"vision_encoder={name} is a {config['model_type']}; use a DINOv2, ViT, CLIP or SigLIP model")
    if config["model_type"] != "dinov2" and image_size != config["image_size"]:
        raise UserError(f"{name} takes one size of image; set image_size={config['image_size']}")
    if image_size % config["patch_size"]:
        raise UserError(f"image_size={image_size} must be a multiple of {name}'s patch size, {config['patch_size']}")
    for key in ("_name_or_path", "id2label", "label2id"):
        config.pop(key, None)
    processing = read_config(folder / "preprocessor_config.json")
    return {"config": config, "mean": processing["image_mean"], "std": processing["image_std"]}


def encoder_weights(name: str) -> Weights:
    encoder = require("transformers").AutoModel.from_pretrained(hub_folder(name))
    if hasattr(encoder.config, "vision_config"):  # it has a text tower too
        encoder = encoder.vision_model
    return {f"vision.encoder.{key}": tensor.detach for key, tensor in encoder.state_dict().items()}
