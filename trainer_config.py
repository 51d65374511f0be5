"""Every setting: its type, its default and one line of help. engine/settings.py fills these from YAML and argv."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator


def key(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


def whole_number(value: Any) -> Any:
    """Let counts be written as 1e9."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value) else value


def literals(kind: Any) -> list[str]:
    """The words that a type allows, if it lists them."""
    return [kind] if isinstance(kind, str) else [word for part in get_args(kind) for word in literals(part)]


Count = Annotated[int, BeforeValidator(whole_number)]
Names = Annotated[
    list[str], BeforeValidator(lambda v: [s.strip() for s in v.split(",") if s] if isinstance(v, str) else v)
]
Steps = Annotated[
    list[Annotated[Count, Field(ge=1)]], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)
]
Numbers = Annotated[list[float], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)]
Files = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "pure_bfloat16"]
Format = Literal["auto", "text", "lines", "jsonl", "json", "csv", "tsv", "plain_tsv", "legacy"]
TokenDtype = Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"]
# The names that the reference lists. One that you add to OPTIMIZERS, SCHEDULES or OBJECTIVES works without being here.
OPTIMIZER_NAMES = ["adamw", "muon", "lion", "sgd", "adafactor", "adagrad", "adamw_torch", "adamw_hf"]
SCHEDULE_NAMES = [
    "cosine", "cosine_with_min_lr", "cosine_with_restarts", "linear", "polynomial", "constant",
    "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "warmup_stable_decay",
]  # fmt: skip
# Those that reach min_lr at lr_decay_iters.
ENDING_SCHEDULES = ["cosine", "cosine_with_min_lr", "linear", "polynomial", "warmup_stable_decay"]
OBJECTIVE_NAMES = ["pretrain", "sft", "dpo", "reward", "grpo", "distill"]
# The choices of keys that also take other text, and other spellings of choices.
WORDS = {
    "init_from": ["scratch", "resume", "auto"],
    "tokenizer": ["char", "byte", "bpe", "gpt2"],
    "chat_template": ["auto", "none"],
    "checkpoint": ["best", "last"],
    "device": ["auto", "cpu", "mps", "cuda"],
}
SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "pure_bf16": "pure_bfloat16"}


class Section(BaseModel):
    """A group of keys. An unknown key is an error, and so is a number that is not finite."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def spelled(cls, name: str, value: Any) -> Any:
        """A choice may be written in any letter case."""
        field = cls.model_fields.get(name)
        if field is None or not isinstance(value, str):
            return value
        word = SPELLINGS.get(value.lower(), value.lower())
        choices = [*literals(field.annotation), *(field.examples or []), *WORDS.get(name, [])]
        return word if re.sub(r":\d+$", "", word) in choices else value  # as in cuda:1

    @model_validator(mode="before")
    @classmethod
    def spell_choices(cls, values: Any) -> Any:
        return (
            {name: cls.spelled(name, value) for name, value in values.items()} if isinstance(values, dict) else values
        )

    def problems(self) -> Iterator[str]:
        """What is wrong with these keys together."""
        yield from ()

    @model_validator(mode="after")
    def check(self, info: ValidationInfo) -> Self:
        """Given a list as the context, it collects all problems in place of stopping at the first."""
        for problem in self.problems():
            if info.context is None:
                raise ValueError(problem)
            info.context.append(problem)
        return self


class TrainingConfig(Section):
    """The loop: batches, budget, optimiser, schedule, device and output."""

    # intervals
    eval_interval: Count = key(500, "steps between evaluations", ge=1)
    log_interval: Count = key(10, "steps between lines of metrics.jsonl", ge=1)
    eval_tokens: Count | None = key(None, "most tokens per evaluation; 0: all; null: as eval_iters says", ge=0)
    eval_iters: Count = key(150, "in place of eval_tokens: this many times 16 x block_size tokens; 0: all", ge=0)
    eval_train: bool = key(False, "also measure the loss on as many training rows, as eval_train/loss")
    eval_only: bool = key(False, "evaluate once and leave; nothing is written")
    eval_at_start: bool = key(True, "also evaluate before the first step")
    save_interval: Count | None = key(None, "also save every this many steps; each evaluation saves anyway", ge=1)
    always_save_checkpoint: bool = key(False, "keep every evaluation's checkpoint, not only the best and newest two")
    save_total_limit: int | None = key(None, "most checkpoints kept, besides the best", ge=1)
    keep_steps: Steps = key([], "steps whose checkpoints are saved and kept for good, such as 500,1000")
    early_stopping: int | None = key(None, "end after this many evaluations in a row without a lower loss", ge=1)
    # start
    fork: str | None = key(None, "RUN@STEP: go on from that checkpoint as a new run, with its optimiser and settings")
    init_from: str = key("scratch", "scratch, resume, auto (resume if possible), gpt2*, a Hub id, or a folder")
    seed: int = key(1337, "decides the initial weights, the order of the data, and dropout")
    overwrite: bool = key(False, "let a fresh start replace the run in out_dir")
    dry_run: bool = key(False, "print parameters, tokens, memory and estimated time; do not train")
    # looking inside
    log_layers: bool = key(False, "also log each layer's gradient, weight and update norms")
    log_attention: bool = key(False, "also log the largest attention logit, from one more forward pass")
    profile_steps: int = key(0, "trace this many steps, after a launch's third, into the run's trace.json", ge=0)
    tensorboard: bool = key(False, "also log to the run's tensorboard/")
    # wandb
    wandb_log: bool = key(False, "also log to Weights & Biases (offline if not logged in)")
    wandb_project: str = key("trainlet", "wandb project")
    wandb_run_name: str | None = key(None, "wandb run name; null: the run folder's name")
    # batch
    gradient_accumulation_steps: Count = key(2, "a step is batch_size x this many sequences, over all ranks", ge=1)
    batch_size: Count = key(128, "most sequences in one forward pass", ge=1)
    block_size: Count = key(256, "context length in tokens", ge=1)
    # model
    dropout: float = key(0.1, "dropout rate; unless set, 0 for dpo, reward and grpo", ge=0, lt=1)
    bias: bool = key(False, "biases in linear layers and LayerNorm")
    layer_sharing: bool = key(False, "consecutive blocks share weights, in model.layer_groups groups")
    # budget
    max_iters: Count = key(3000, "updates to make", ge=0)
    epochs: float | None = key(None, "in place of max_iters: passes over the training data", gt=0)
    max_tokens: Count | None = key(None, "in place of max_iters: tokens to train on", gt=0)
    tokens_per_param: float | None = key(None, "in place of max_iters: tokens per parameter of blocks and head", gt=0)
    max_minutes: float | None = key(None, "end after this much training time, with the rate decayed", gt=0)
    # optimiser
    optimizer: str = key(
        "adamw", "muon updates the blocks' matrices and leaves the rest to AdamW", examples=OPTIMIZER_NAMES
    )
    learning_rate: float = key(4e-4, "peak learning rate", gt=0)
    embedding_lr: float | None = key(None, "peak rate of the embedding tables; null: learning_rate", gt=0)
    muon_lr: float = key(0.02, "peak rate of the matrices that Muon updates", gt=0)
    ngram_lr: float | None = key(None, "with muon: the n-gram table gets sparse Adagrad at this peak rate", gt=0)
    lr_multiplier: float = key(1.0, "multiplies every rate, also those that `depth` sets", gt=0)
    momentum: float = key(0.95, "momentum of Muon and SGD", ge=0, lt=1)
    weight_decay: float = key(0.0, "weight decay of matrices (lion: 0.015 unless set)", ge=0)
    beta1: float = key(0.9, "first-moment decay (lion: 0.95 unless set)", ge=0, lt=1)
    beta2: float = key(0.95, "second-moment decay (lion: 0.98 unless set)", ge=0, lt=1)
    grad_clip: float = key(1.0, "largest gradient norm; 0: off", ge=0)
    # schedule
    lr_schedule: str = key("cosine", "shape of the learning rate after warm-up", examples=SCHEDULE_NAMES)
    decay_lr: bool = key(True, "false: a constant rate, without warm-up")
    warmup_iters: Count = key(200, "steps of linear warm-up", ge=0)
    initial_lr: float | None = key(None, "rate of the warm-up's first step; null: one step above zero", ge=0)
    warmup_ratio: float | None = key(None, "in place of warmup_iters: warm-up as a share of the run", ge=0, le=1)
    lr_decay_iters: Count | None = key(5000, "step at which the rate reaches min_lr; null: max_iters", ge=1)
    min_lr: float = key(4e-5, "final learning rate; the other rates fall in proportion", ge=0)
    decay_fraction: float = key(0.2, "warmup_stable_decay: share of lr_decay_iters spent decaying", gt=0, le=1)
    restart_period: Count = key(1000, "cosine_with_restarts: steps in the first cycle", ge=1)
    restart_period_mul: float = key(1.0, "cosine_with_restarts: each cycle is this much longer than the last", ge=1)
    polynomial_power: float = key(2.0, "polynomial: the exponent", gt=0)
    plateau_patience: int = key(2, "reduce_lr_on_plateau: evaluations without gain that are tolerated", ge=0)
    plateau_factor: float = key(0.5, "reduce_lr_on_plateau: what the rate is then multiplied by", gt=0, lt=1)
    # system
    backend: Literal["auto", "nccl", "gloo"] = key("auto", "how ranks talk; auto: nccl on CUDA, else gloo")
    device: Device = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: Dtype = key("auto", "auto: bfloat16 where native, else float16 on CUDA, else float32")
    compile: Literal["auto"] | bool = key(
        "auto", "torch.compile; auto: for pretraining that is long enough to repay it"
    )
    # output
    out_dir: str = key("default", "the run folder, inside outputs.pretrained_models unless absolute", min_length=1)
    save_weights: bool = key(False, "also write the best weights alone, as best.safetensors")
    train_or_dev: Literal["train", "dev"] = key("train", "train on data.train, or on the smaller data.dev")
    plot: bool = key(True, "keep metrics.png current, if matplotlib is installed")
    sample_tokens: int = key(200, "length of the sample printed at the end; 0: none", ge=0)
    objective: str = key("pretrain", "what is optimised", examples=OBJECTIVE_NAMES)

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def table_learns_by_rows(self) -> bool:
        """Whether an n-gram table gets the update in engine/table.py."""
        return self.optimizer == "muon" and self.ngram_lr is not None

    @model_validator(mode="after")
    def derive_defaults(self) -> Self:
        defaults: dict[str, float] = {}
        if self.optimizer == "lion":
            defaults |= {"beta1": 0.95, "beta2": 0.98, "weight_decay": 0.015}
        if self.min_lr > self.learning_rate:
            defaults["min_lr"] = self.learning_rate / 10
        for name in defaults.keys() - self.model_fields_set:
            setattr(self, name, defaults[name])
        if self.optimizer in ("adamw_torch", "adamw_hf"):
            self.optimizer = "adamw"
        return self

    def problems(self) -> Iterator[str]:
        if self.decay_lr and "min_lr" in self.model_fields_set and self.min_lr > self.learning_rate:
            yield f"min_lr={self.min_lr} is above learning_rate={self.learning_rate}; lower min_lr"
        if (self.initial_lr or 0) > self.learning_rate:
            yield f"initial_lr={self.initial_lr} is above learning_rate={self.learning_rate}; lower initial_lr"


class RopeScaling(Section):
    """How rotary positions are stretched to a longer context."""

    type: Literal["linear", "dynamic", "yarn", "llama3"]
    factor: float = Field(ge=1)
    original_length: int | None = Field(default=None, ge=1)  # before stretching; null: the pretrained model's
    low_freq_factor: float = 1.0  # llama3 only
    high_freq_factor: float = 4.0


PRESETS: dict[str, dict[str, Any]] = {
    "llama": {},  # the defaults below
    "gpt2": {"norm": "layer", "positions": "learned", "mlp": "gelu"},
    "fast": {"norm": "plain", "mlp": "relu2", "qk_norm": True, "tie_embeddings": False, "zero_init": True,
             "token_shift": True, "ngram": 4},
}  # fmt: skip
if TYPE_CHECKING:
    Preset = str
else:
    Preset = Literal[tuple(PRESETS)]


class ModelConfig(Section):
    """The shape of the model, and the switches of model.py."""

    arch: Preset = key("llama", "a preset of the switches below, whose defaults are llama's")
    depth: int | None = key(None, "the size dial: sets layers, width, heads, rates and token budget", ge=1)
    n_layer: int = key(6, "blocks", ge=1)
    n_head: int = key(4, "attention heads", ge=1)
    n_kv_head: int | None = key(None, "key and value heads; null: n_head", ge=1)
    n_embd: int = key(64, "width", ge=1)
    head_dim: int | None = key(None, "width of one head; null: n_embd / n_head", ge=1)
    n_hidden: int | None = key(None, "MLP width; null: 4 x n_embd, or for swiglu 8/3 x, rounded up to 64", ge=1)
    norm: Literal["rms", "layer", "plain"] = key("rms", "RMSNorm, LayerNorm, or LayerNorm without weights")
    norm_eps: float = key(1e-5, "added to the variance in every norm", gt=0)
    positions: Literal["rope", "learned"] = key("rope", "rotary positions, or a learned table")
    rope_theta: float = key(10000.0, "base of the rotary wavelengths", gt=1)
    rope_scaling: RopeScaling | None = key(None, "a longer context: {type: linear|dynamic|yarn|llama3, factor: 4}")
    mlp: Literal["swiglu", "gelu", "exact_gelu", "relu2"] = key("swiglu", "the MLP's activation; gelu is GPT-2's")
    qk_norm: bool = key(False, "normalise each head's queries and keys")
    qkv_bias: bool = key(False, "biases on queries, keys and values alone, as in Qwen2")
    tie_embeddings: bool = key(True, "the head and the embedding are one matrix")
    layer_groups: int = key(1, "with layer_sharing: how many distinct blocks there are", ge=1)
    zero_init: bool = key(False, "start output projections at zero and scale the rest by width")
    initializer_range: float = key(0.02, "without zero_init: the standard deviation of initial weights", gt=0)
    token_shift: bool = key(False, "mix the previous position into each block's inputs")
    ngram: int = key(1, "also embed hashes of the last 2 to this many tokens; 1: off", ge=1, le=8)
    ngram_rows: Count = key(8192, "rows in the table of those hashes", ge=1)
    recall: int = key(0, "also embed what followed the last 1 to this many tokens earlier on; 0: off", ge=0, le=8)
    n_expert: int = key(0, "routed MLPs per block; 0: one dense MLP", ge=0)
    experts_per_token: int = key(2, "how many of them each token uses", ge=1)
    aux_loss_coef: float = key(0.01, "weight of the experts' load-balancing loss", ge=0)
    vision_encoder: str | None = key(None, "Hub id or folder of an image encoder, such as facebook/dinov2-small")
    image_size: int = key(224, "images are resized to this many pixels square", ge=1, le=2048)

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_width(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_hidden or (-(-8 * self.n_embd // (3 * 64)) * 64 if self.mlp == "swiglu" else 4 * self.n_embd)

    @model_validator(mode="before")
    @classmethod
    def apply_preset(cls, values: Any) -> Any:
        return (
            PRESETS.get(cls.spelled("arch", str(values.get("arch"))), {}) | values
            if isinstance(values, dict)
            else values
        )

    def problems(self) -> Iterator[str]:
        if not self.head_dim and self.n_embd % self.n_head:
            yield f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}"
        elif self.positions == "rope" and self.head_width % 2:
            yield f"rotary positions need n_embd / n_head even, not {self.head_width}"
        if self.n_head % self.kv_heads:
            yield f"n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}"
        if self.rope_scaling and self.positions != "rope":
            yield "rope_scaling needs rotary positions, and this model's are learned"
        if 0 < self.n_expert < self.experts_per_token:
            yield "experts_per_token is above n_expert; lower it"


class Architecture(ModelConfig):
    """All that model.py needs: the `model` section, plus what the tokenizer and other sections decide."""

    arch: str = "llama"  # type: ignore[assignment]  # a stored model may outlive its preset
    vocab_size: int
    block_size: Count
    bias: bool = False
    dropout: float = 0.0
    layer_sharing: bool = False
    reward_head: bool = False
    vision: dict[str, Any] | None = None  # the image encoder's own config, and how its input is normalised
    transformers: dict[str, Any] | None = None  # the config of a family that runs on transformers' modules instead
    new_tokens: list[int] = []  # ids that the base model never learnt, whose rows an adapter trains

    @staticmethod
    def as_stored(values: dict[str, Any]) -> dict[str, Any]:
        """A stored model's values, complete. A switch added since then gets its default, whatever the preset says."""
        return {name: field.default for name, field in ModelConfig.model_fields.items()} | values

    @property
    def family(self) -> str:
        return self.transformers["config"]["model_type"] if self.transformers else self.arch

    @property
    def patches(self) -> int:
        """Tokens per image."""
        return (self.image_size // self.vision["config"]["patch_size"]) ** 2 if self.vision else 0


class SourceConfig(Section):
    """One part of a mixture of data."""

    train: Files
    val: Files = []
    dev: Files = []
    weight: float | None = Field(default=None, gt=0)  # multiplies the source's size
    share: float | None = Field(default=None, gt=0)  # or: its share of all rows, whatever its size
    text_field: str | None = None
    encoding: str | None = None
    format: Format | None = None
    token_dtype: TokenDtype | None = None


class DataConfig(Section):
    """Which files are read, and how they become tokens."""

    train: Files = key([], "file, folder, glob, URL or hf://datasets/...; none: Python's own documentation")
    val: Files = key([], "validation data; none: hold out val_fraction of train")
    dev: Files = key([], "a smaller training set, for train_or_dev=dev")
    sources: dict[str, SourceConfig] = key({}, "in place of train, a mixture: {NAME: {train, val, weight or share}}")
    val_fraction: float = key(0.1, "share held out when there is no val; 0: train without validation", ge=0, lt=1)
    shuffle: bool = key(True, "false: rows come in the order of the files")
    tokenizer: str = key("gpt2", "char, byte, bpe (trained here), a tiktoken encoding, a Hub id, or a folder")
    bpe_vocab_size: Count = key(4096, "vocabulary of tokenizer=bpe", ge=257)
    add_tokens: Names = key([], "new tokens; the embedding and the head grow to hold them")
    format: Format = key("auto", "how to read the files; auto: by their names; lines: a document on each line")
    token_dtype: TokenDtype = key("auto", "type of the ids in bare .bin files; auto: by their bytes")
    text_field: str = key("text", "the field or column of a table that holds the text")
    encoding: str = key("utf-8", "encoding of the data files")
    skip_bad_rows: bool = key(False, "count and skip rows that cannot be read, instead of stopping")
    long_documents: Literal["keep", "truncate", "random", "windows"] = key(
        "keep", "keep: one stream cut into rows; else a row holds one document's start, a random window, or each window"
    )
    mask_documents: bool = key(False, "attention stops at document boundaries")
    chat_template: str = key("auto", "auto: the tokenizer's, or else a simple one; none: plain text; or a Jinja file")
    template_args: dict[str, Any] = key({}, "defaults for the template's arguments, such as {enable_thinking: false}")
    mask_prompt: bool = key(True, "only assistant tokens and their end token are targets")
    pack: bool = key(True, "lay a batch's examples end to end instead of padding them; the loss is the same")
    critical_tokens: Names = key([], "ids of the tokens that weigh critical_alpha as targets")
    critical_alpha: float = key(2.0, "weight of critical tokens; the others weigh 1", gt=0)
    show_example: bool = key(False, "print one example with its trained tokens marked")

    def problems(self) -> Iterator[str]:
        sources = self.sources.values()
        if sources and (self.train or self.val or self.dev):
            yield "data.sources replaces data.train, val and dev; keep one"
        if any(source.share for source in sources) and any(source.weight or not source.share for source in sources):
            yield "data.sources: give all a share, or all a weight"
        if not all(map(str.isdecimal, self.critical_tokens)):
            yield "critical_tokens takes token ids, such as 13,198"
        for encoding in [self.encoding, *(source.encoding for source in sources if source.encoding)]:
            try:
                "a".encode(encoding)
            except LookupError:
                yield f"encoding={encoding} is unknown; try utf-8, utf-16 or cp1252"


class OutputsConfig(Section):
    """Where run folders and the cache are."""

    pretrained_models: str = key("runs", "the folder that holds run folders")
    cache_dir: str | None = key(None, "token files and downloads; null: $TRAINLET_CACHE, or ~/.cache/trainlet")


class ParallelConfig(Section):
    """How ranks share the memory of a run."""

    strategy: Literal["ddp", "zero1", "zero2", "zero3", "hybrid"] = key(
        "ddp", "what ranks shard: nothing, optimiser state, also gradients, also weights, or all within each node"
    )
    offload: bool = key(False, "keep sharded weights, gradients and optimiser state in host memory")
    activation_checkpointing: bool = key(False, "recompute each block in the backward pass, to save memory")
    timeout: float = key(600, "seconds to wait for another rank before giving up", gt=0)

    @property
    def sharded(self) -> bool:
        return self.strategy in ("zero2", "zero3", "hybrid")


class EvaluationConfig(Section):
    """What each evaluation does besides measuring the validation loss."""

    tasks: Files = key([], "single-choice, HellaSwag or BLiMP files, scored at each evaluation")
    few_shot: int = key(0, "solved questions shown before each single-choice question", ge=0)
    prompts: Files = key([], "prompts, completed into the run's generations/ at each evaluation")
    generation_tokens: int = key(64, "most tokens in each of those completions", ge=1)
    generation_temperature: float = key(0.0, "their temperature; 0: always the likeliest token", ge=0)
    generation_top_k: int = key(0, "sample them among this many likeliest tokens; 0: all", ge=0)
    generation_top_p: float = key(1.0, "sample them among the likeliest tokens that hold this much", gt=0, le=1)


class AdapterConfig(Section):
    """Training only part of a model: LoRA, quantising and freezing."""

    lora_rank: int = key(0, "rank of the LoRA matrices; 0: train the weights themselves", ge=0)
    lora_alpha: float = key(16, "the adapter's output is scaled by lora_alpha / lora_rank", gt=0)
    lora_dropout: float = key(0.0, "dropout on the adapter's input", ge=0, lt=1)
    target_modules: Names = key([], "layers to adapt, such as q_proj,v_proj; none: every projection in the blocks")
    pissa: bool = key(False, "start the adapter from the weights' principal components")
    continue_adapter: bool = key(False, "go on training the adapter of the init_from run, not a new one on top")
    quantize: Literal["4bit", "8bit", "hqq", "eetq"] | None = key(None, "hold the base in 4bit, 8bit or hqq")
    train_last_blocks: int = key(0, "train only this many blocks at the end; 0: all", ge=0)
    train_modules: Names = key([], "train only these modules (and those blocks), such as lm_head,mlp")
    freeze_decoder: bool = key(False, "with images: train no part of the language model")
    freeze_encoder: bool = key(True, "with images: train no part of the image encoder")

    @property
    def trains_whole_decoder(self) -> bool:
        return not (self.lora_rank or self.train_modules or self.train_last_blocks or self.freeze_decoder)

    @property
    def scale(self) -> float:
        return self.lora_alpha / (self.lora_rank or 1)


class DpoConfig(Section):
    """Read by objective=dpo."""

    beta: float = key(0.1, "how closely the policy is held to the reference", gt=0)
    label_smoothing: float = key(0.0, "share of the preferences assumed to be wrong", ge=0, lt=0.5)
    ipo: bool = key(False, "use the IPO loss, on log-probabilities per token")
    nll_loss_coef: float = key(0.0, "weight of the chosen answer's mean negative log-likelihood", ge=0)


class RewardConfig(Section):
    """Read by objective=reward."""

    downscale_weight: bool = key(False, "start the new score head at a tenth of its usual size")
    save_delta_scores: bool = key(False, "write each validation pair's margin to the run's margins/")


class GrpoConfig(Section):
    """Read by objective=grpo."""

    reward_fn: Annotated[str, BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list) else v)] = key(
        "answer", "answer (match the row's answer), FILE.py:FUNCTION, or a reward model's run; or several: a,b"
    )
    reward_weights: Numbers = key([], "the weight of each reward in their sum; none: all 1")
    group_size: int = key(8, "completions per prompt", ge=2)
    grpo_steps: int = key(1, "updates per rollout", ge=1)
    clip_eps: float = key(0.2, "the probability ratio is clipped to 1 +- this", gt=0)
    kl_weight: float = key(0.04, "weight of the KL to the starting model; 0 also spares its memory", ge=0)
    max_new_tokens: int = key(64, "most tokens in a completion", ge=1)
    temperature: float = key(1.0, "temperature of sampling and of scoring", gt=0)
    top_k: int = key(0, "sample among this many likeliest tokens; 0: all", ge=0)
    top_p: float = key(1.0, "sample among the likeliest tokens that hold this much probability", gt=0, le=1)
    suppress_tokens: list[int] = key([], "ids that are never sampled, such as [0, 2]")

    @property
    def reward_names(self) -> list[str]:
        return [name.strip() for name in self.reward_fn.removeprefix("[").removesuffix("]").split(",")]

    def problems(self) -> Iterator[str]:
        if self.reward_weights and len(self.reward_weights) != len(self.reward_names):
            yield f"reward_weights needs a weight for each of the {len(self.reward_names)} rewards in reward_fn"
        if self.reward_weights and not any(self.reward_weights):
            yield "reward_weights are all 0, which leaves nothing to learn from; raise one"


class DistillConfig(Section):
    """Read by objective=distill."""

    teacher: str | None = key(None, "run, folder or Hub id of the teacher; it must have the same vocabulary")
    kd_coef: float = key(0.4, "loss = (1 - this) x cross-entropy + this x KL(teacher, student)", ge=0, le=1)


class TrainerConfig(Section):
    """The whole of config.yaml. What an objective needs of it is in that objective's `check_config`.

    A key may also be given, read and set without its section: `config.batch_size` is `config.training.batch_size`.
    """

    training: TrainingConfig = Field(default_factory=TrainingConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    outputs: OutputsConfig = Field(default_factory=OutputsConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    adapter: AdapterConfig = Field(default_factory=AdapterConfig)
    dpo: DpoConfig = Field(default_factory=DpoConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    grpo: GrpoConfig = Field(default_factory=GrpoConfig)
    distill: DistillConfig = Field(default_factory=DistillConfig)

    def problems(self) -> Iterator[str]:
        cfg, data, adapter, parallel = self.training, self.data, self.adapter, self.parallel
        has_dev = all(source.dev for source in data.sources.values()) if data.sources else data.dev
        if cfg.train_or_dev == "dev" and not has_dev:
            yield "train_or_dev=dev needs data.dev=FILE"
        if cfg.layer_sharing and self.model.layer_groups > self.model.n_layer:
            yield "layer_groups is above n_layer; lower it"
        if cfg.backend == "nccl" and cfg.device in ("cpu", "mps"):
            yield "backend=nccl needs CUDA; use backend=auto"
        if parallel.offload and not parallel.sharded:
            yield "offload needs strategy=zero2, zero3 or hybrid"
        if parallel.sharded and cfg.optimizer == "adafactor":
            yield f"adafactor needs whole matrices: use zero1, not strategy={parallel.strategy}"
        if parallel.sharded and adapter.quantize:
            yield f"quantised weights cannot be sharded: use zero1, not strategy={parallel.strategy}"
        if adapter.quantize == "eetq":
            yield "eetq is not offered; use quantize=8bit, 4bit or hqq"
        elif adapter.quantize and not adapter.lora_rank:
            yield "quantised weights cannot be trained; add lora_rank=8"
        if adapter.lora_rank and adapter.freeze_decoder:
            yield "freeze_decoder would freeze the adapter; drop one"
        if self.dpo.ipo and self.dpo.label_smoothing:
            yield "the IPO loss has no label_smoothing; drop one"

    @model_validator(mode="before")
    @classmethod
    def sort_into_sections(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        nested = {name: value for name, value in values.items() if name not in SECTION_OF}
        for name in values.keys() & SECTION_OF.keys():
            nested[SECTION_OF[name]] = dict(nested.get(SECTION_OF[name]) or {}) | {name: values[name]}
        return nested

    if not TYPE_CHECKING:  # or a type checker would let every misspelt name through

        def __getattr__(self, name: str) -> Any:
            return getattr(getattr(self, SECTION_OF[name]), name) if name in SECTION_OF else super().__getattr__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in SECTION_OF:
                setattr(getattr(self, SECTION_OF[name]), name, value)
            else:
                super().__setattr__(name, value)


SECTIONS: dict[str, Any] = {name: field.annotation for name, field in TrainerConfig.model_fields.items()}
SECTION_OF = {key: name for name, section in reversed(SECTIONS.items()) for key in section.model_fields}
