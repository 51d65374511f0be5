"""The Architecture of a new run, from its config, its tokenizer and the model that it starts from."""

from storage.trained import TrainedModel
from trainer_config import Architecture, TrainerConfig
from utils import UserError, say


def new_architecture(
    config: TrainerConfig, start: TrainedModel | None, vocab_size: int, reward_head: bool
) -> Architecture:
    cfg, model = config.training, config.model
    values = model.model_dump()
    values |= {"bias": cfg.bias, "dropout": cfg.dropout, "layer_sharing": cfg.layer_sharing, "reward_head": reward_head}
    context, vision = cfg.block_size, None
    if start:
        values["transformers"] = start.arch.transformers
        context, vision = start.arch.block_size, start.arch.vision
        vocab_size = max(vocab_size, start.arch.vocab_size)
        if cfg.block_size > context and model.positions == "learned":
            raise UserError(f"{start.name} knows {context} positions; set block_size={context} or less")
        if cfg.block_size > context and not model.rope_scaling:
            say(f"note: {start.name} was trained on {context} positions; model.rope_scaling may help")
    if model.rope_scaling and not model.rope_scaling.original_length:
        values["rope_scaling"]["original_length"] = context
    if model.vision_encoder and not vision:
        from hf.encoder import describe_encoder

        vision = describe_encoder(model.vision_encoder, model.image_size)
    return Architecture(**values, vocab_size=vocab_size, block_size=max(context, cfg.block_size), vision=vision)
