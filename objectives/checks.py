"""What a model that is pretrained, adapted or made of experts asks of the config, and the shape that follows."""

from engine.trained import TrainedModel
from trainer_config import TrainerConfig
from utils import UserError, say, warn


def check_adapter(config: TrainerConfig) -> None:
    if config.quantize and not config.lora_rank:
        raise UserError("quantised weights cannot be trained; add lora_rank=8")
    if config.lora_rank and config.freeze_decoder:
        raise UserError("freeze_decoder would freeze the adapter; drop one")
    if config.init_from != "scratch":
        return
    if config.lora_rank or config.continue_adapter:
        raise UserError("an adapter needs a trained model under it; set init_from=RUN_OR_HUB_ID")
    for key in ("freeze_decoder", "train_last_blocks"):
        if getattr(config, key):
            raise UserError(f"{key} would freeze random weights; set init_from=RUN_OR_HUB_ID")
    if config.train_modules:
        warn("train_modules leaves all other weights random for good; init_from=RUN_OR_HUB_ID gives trained ones")


def new_architecture(config: TrainerConfig, start: TrainedModel | None, vocab_size: int) -> dict:
    """What a new run's Architecture has besides the config's own values."""
    if 0 < config.n_expert < config.experts_per_token:
        raise UserError("experts_per_token is above n_expert; lower it")
    values: dict = {"vocab_size": vocab_size}
    context = start.arch.block_size if start else config.block_size
    if start:
        values = start.arch.model_dump(include={"transformers", "vision"})
        values |= {"vocab_size": max(vocab_size, start.arch.vocab_size), "block_size": max(context, config.block_size)}
        if config.block_size > context and config.positions == "learned":
            raise UserError(f"{start.name} knows {context} positions; set block_size={context} or less")
        if config.block_size > context and not config.rope_scaling:
            say(f"note: {start.name} was trained on {context} positions; model.rope_scaling may help")
    if scaling := config.rope_scaling:
        values["rope_scaling"] = scaling.model_dump() | {"original_length": scaling.original_length or context}
        if scaling.type != "llama3":
            for key in scaling.model_dump(include={"low_freq_factor", "high_freq_factor"}, exclude_defaults=True):
                say(f"note: model.rope_scaling.{key} does nothing without type=llama3")
    if config.vision_encoder and not values.get("vision"):
        from hf.encoder import describe_encoder

        values["vision"] = describe_encoder(config.vision_encoder, config.image_size)
    return values
