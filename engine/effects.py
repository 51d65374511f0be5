"""Keys that were set, and that would change nothing in this run."""

import re

from engine.settings import FIELDS, Settings, flatten
from trainer_config import ENDING_SCHEDULES, OPTIMIZER_NAMES, SCHEDULE_NAMES, TrainerConfig
from utils import UserError, say, world_size

Needs = list[tuple[str, object, str]]  # a pattern of keys, whether they work in this run, and what would make them


def switches(config: TrainerConfig) -> Needs:
    """Keys that belong to a feature which is off. As an argument, that is a mistake."""
    cfg, model = config.training, config.model

    def optimizer_is(*names: str) -> bool:
        return cfg.optimizer in names or cfg.optimizer not in OPTIMIZER_NAMES  # a user's own may read any key

    def schedule_is(name: str) -> bool:
        return cfg.decay_lr and (cfg.lr_schedule == name or cfg.lr_schedule not in SCHEDULE_NAMES)

    return [
        ("muon_lr|ngram_lr", optimizer_is("muon"), "optimizer=muon"),
        ("momentum", optimizer_is("muon", "sgd"), "optimizer=muon or sgd"),
        ("beta1|beta2", optimizer_is("adamw", "muon", "lion"), "optimizer=adamw, muon or lion"),
        ("decay_fraction", schedule_is("warmup_stable_decay"), "lr_schedule=warmup_stable_decay"),
        ("restart_.*", schedule_is("cosine_with_restarts"), "lr_schedule=cosine_with_restarts"),
        ("polynomial_power", schedule_is("polynomial"), "lr_schedule=polynomial"),
        ("plateau_.*", schedule_is("reduce_lr_on_plateau"), "lr_schedule=reduce_lr_on_plateau"),
        ("layer_groups", cfg.layer_sharing, "layer_sharing=true"),
        ("experts_per_token|aux_loss_coef", model.n_expert, "n_expert"),
        ("image_size|freeze_decoder|freeze_encoder", model.vision_encoder, "vision_encoder"),
        ("bpe_vocab_size", config.data.tokenizer == "bpe", "tokenizer=bpe"),
        ("lora_alpha|lora_dropout|target_modules|pissa", config.adapter.lora_rank, "lora_rank"),
        ("few_shot", config.evaluation.tasks, "evaluation.tasks"),
    ]


def circumstances(config: TrainerConfig) -> Needs:
    """Keys that one script may well pass to several runs, of which only some read them. They get a note."""
    cfg, model, data, adapter = config.training, config.model, config.data, config.adapter
    sources = data.sources.values()
    flat = cfg.lr_schedule in ("constant", "constant_with_warmup")
    ends = cfg.lr_schedule in ENDING_SCHEDULES or cfg.lr_schedule not in SCHEDULE_NAMES
    warms_up = cfg.warmup_iters if cfg.warmup_ratio is None else cfg.warmup_ratio
    holds_out = not all(source.val for source in sources) if sources else not data.val
    validates = data.val_fraction or data.val or any(source.val for source in sources) or cfg.eval_train
    trains_tables = adapter.trains_whole_decoder or adapter.train_modules or data.add_tokens
    can_sample = not (model.vision_encoder or config.parallel.sharded)
    return [
        ("lr_schedule|warmup_.*|initial_lr|lr_decay_iters|min_lr", cfg.decay_lr, "decay_lr=true"),
        ("warmup_.*|initial_lr", cfg.lr_schedule != "constant", "a warm-up, as in lr_schedule=constant_with_warmup"),
        ("initial_lr", warms_up, "warmup_iters"),
        ("min_lr", not flat, "an lr_schedule that decays"),
        ("lr_decay_iters", ends, "an lr_schedule that ends, such as cosine"),
        ("embedding_lr", trains_tables, "embeddings that train"),
        ("wandb_project|wandb_run_name", cfg.wandb_log, "wandb_log=true"),
        ("eval_iters|eval_tokens|early_stopping", validates, "validation data"),
        ("sample_tokens", can_sample or not cfg.sample_tokens, "an unsharded model that reads no images"),
        ("strategy|backend|timeout", world_size() > 1 or config.parallel.sharded, "several ranks"),
        ("ngram_rows|ngram_lr", model.ngram > 1, "ngram=2 or more"),
        ("rope_theta", model.positions == "rope", "positions=rope"),
        ("qkv_bias", not cfg.bias, "bias=false"),
        ("initializer_range", not model.zero_init, "zero_init=false"),
        (r"(sources\.[^.]+\.)?dev", cfg.train_or_dev == "dev", "train_or_dev=dev"),
        ("val_fraction", holds_out, "data that lacks a val of its own"),
        ("critical_alpha", data.critical_tokens, "critical_tokens"),
        ("generation_.*", config.evaluation.prompts, "evaluation.prompts"),
        ("generation_top_.", config.evaluation.generation_temperature, "generation_temperature above 0"),
        ("clip_eps", config.grpo.grpo_steps > 1, "grpo_steps=2 or more"),
        (r"rope_scaling\..*_freq_factor", model.rope_scaling and model.rope_scaling.type == "llama3", "type=llama3"),
    ]


def lacking(key: str, needs: Needs) -> str | None:
    unmet = (need for pattern, works, need in needs if not works and re.fullmatch(rf"(\w+\.)?({pattern})", key))
    return next(unmet, None)


def leaves(key: str, value: object) -> list[str]:
    """The key, or for a mapping the dotted keys inside it."""
    if isinstance(value, dict):
        return [leaf for name, inner in value.items() for leaf in leaves(f"{key}.{name}", inner)]
    return [key]


def idle_keys(
    config: TrainerConfig, recipe: Settings, overrides: Settings, unread: dict[str, str]
) -> tuple[list[str], list[str]]:
    """What to refuse, and what to note. `unread` holds the objective's idle keys, each with what would read them."""
    values, refusals, notes = flatten(config), [], []
    strict: Needs = [(pattern, False, need) for pattern, need in unread.items()]
    strict += switches(config)
    lenient = circumstances(config)
    for given, value in (recipe | overrides).items():
        is_default = given in FIELDS and values[given] == FIELDS[given].default
        if value is None or (is_default and given not in overrides):
            continue
        for key in leaves(given, value):
            need = lacking(key, strict)
            if need and given in overrides and not is_default:
                refusals.append(f"{key} does nothing without {need}; set that, or drop it")
            elif need := need or lacking(key, lenient):
                notes.append(f"note: {key} does nothing without {need}")
    return refusals, notes


def check_effect(config: TrainerConfig, recipe: Settings, overrides: Settings, unread: dict[str, str]) -> None:
    refusals, notes = idle_keys(config, recipe, overrides, unread)
    if refusals:
        raise UserError(*refusals)
    for note in notes:
        say(note)
