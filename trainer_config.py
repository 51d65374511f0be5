"""Every setting, with its type and its default; and the size dial. settings.py fills them from YAML and arguments.

The comment beside a key is its line in --help. One that starts with `needs KEY:`, `needs KEY=a or b:` or
`needs KEY!=a:` says when the key takes effect, and as an argument to any other run the key is refused.
With `for` in place of `needs` it gets a note, as one script may well pass it to several runs.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

KEY_LINE = r"\n    (\w+): .*?  # (.*)"
HELP = dict(re.findall(KEY_LINE, Path(__file__).read_text("utf-8")))
CHOICES = {  # the usual values of the keys that also take others
    "init_from": "scratch resume auto",
    "optimizer": "adamw muon lion sgd adafactor adagrad",
    "lr_schedule": "cosine cosine_with_restarts linear polynomial constant constant_with_warmup inverse_sqrt "
    "reduce_lr_on_plateau warmup_stable_decay",
    "objective": "pretrain sft dpo reward grpo distill",
    "tokenizer": "char byte bpe gpt2",
    "chat_template": "auto none",
    "arch": "llama gpt2 fast gated",
    "device": "auto cpu mps cuda",
}
SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "cosine_with_min_lr": "cosine"}
SPELLINGS |= {"adamw_torch": "adamw", "adamw_hf": "adamw"}
# What `auto` means for a small model from scratch. objectives/defaults.py chooses for other jobs.
AUTO = {"learning_rate": 3e-3, "block_size": 64, "batch_size": 16, "warmup_iters": None}

Exponent = BeforeValidator(lambda value: float(value) if re.fullmatch(r"[\d.]+[eE]\+?\d+", str(value)) else value)
CommaList = BeforeValidator(lambda value: re.findall(r"[^,\s](?:[^,]*[^,\s])?", value) if type(value) is str else value)
Count = Annotated[int, Field(ge=0), Exponent]  # also as 1e9
Size = Annotated[int, Field(ge=1), Exponent]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[Amount, Field(lt=1)]
Weight = Annotated[Amount, Field(le=1)]
Share = Annotated[Positive, Field(le=1)]
Names = Annotated[list[str], CommaList]
Files = Annotated[list[str], BeforeValidator(lambda value: [value] if type(value) is str else value or [])]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "pure_bfloat16"]
Format = Literal["auto", "text", "lines", "jsonl", "json", "csv", "tsv", "plain_tsv"]
Cutting = Literal["keep", "truncate", "random", "windows"]
Sharding = Literal["ddp", "zero1", "zero2", "zero3", "hybrid"]
TokenDtype = Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"]


class Section(BaseModel, extra="forbid", allow_inf_nan=False, defer_build=True):
    """A group of keys. An unknown key is an error, and so is a number that is not finite."""

    @model_validator(mode="before")
    @classmethod
    def spell_choices(cls, given: Any) -> Any:
        """A choice may be written in any letter case."""
        if not isinstance(given, dict):
            return given
        values = dict(given)
        for name in values.keys() & cls.model_fields.keys():
            word = str(values[name]).lower()
            word = SPELLINGS.get(word, word)
            if repr(word) in f"{cls.model_fields[name].annotation} {CHOICES.get(name, '').split()}":
                values[name] = word
        return cls.with_defaults(values)

    @classmethod
    def with_defaults(cls, values: dict) -> dict:
        """The place for defaults that follow another key."""
        return values


def check(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


class TrainingConfig(Section):
    """The loop: batches, budget, optimiser, schedule, device and output."""

    # intervals
    eval_interval: Size = 500  # steps between evaluations
    log_interval: Size = 10  # steps between lines of metrics.jsonl
    eval_tokens: Count | None = None  # most tokens per evaluation; 0: all; null: as eval_iters says
    eval_iters: Count = 150  # in place of eval_tokens: this many times 16 x block_size tokens; 0: all
    eval_train: bool = False  # also measure the loss on as many training rows, as eval_train/loss
    eval_only: bool = False  # evaluate once and leave; nothing is written
    eval_at_start: bool = True  # also evaluate before the first step
    save_interval: Size | None = None  # also save every this many steps; each evaluation saves anyway
    always_save_checkpoint: bool = False  # keep every evaluation's checkpoint, not only the best and newest two
    save_total_limit: Size | None = None  # most checkpoints kept, besides the best
    keep_steps: Annotated[list[Size], CommaList] = []  # steps whose checkpoints are kept for good, as 500,1000
    early_stopping: Size | None = None  # end after this many evaluations in a row without a lower loss
    # start
    fork: str | None = None  # RUN@STEP: go on from that checkpoint as a new run, with its optimiser and settings
    init_from: str = "scratch"  # auto resumes if it can; or gpt2*, a Hub id or a folder
    seed: int = 1337  # decides the initial weights, the order of the data, and dropout
    overwrite: bool = False  # let a fresh start replace the run in out_dir
    accept_new_data: bool = False  # let this resume go on though the training files have changed
    dry_run: bool = False  # print parameters, tokens, memory and estimated time; do not train
    # looking inside
    log_layers: bool = False  # also log each layer's gradient, weight and update norms
    log_attention: bool = False  # also log the largest attention logit, from one more forward pass
    profile_steps: Count = 0  # trace this many steps, after a launch's third, into the run's trace.json
    tensorboard: bool = False  # also log to the run's tensorboard/
    # wandb
    wandb_log: bool = False  # also log to Weights & Biases (offline if not logged in)
    wandb_project: str = "trainlet"  # for wandb_log: its project
    wandb_run_name: str | None = None  # for wandb_log: the run's name; null: its folder's
    # batch
    gradient_accumulation_steps: Size = 2  # a step is batch_size x this many sequences, over all ranks
    batch_size: Size = 128  # most sequences in one forward pass; auto: to suit the job
    block_size: Size = 256  # context length in tokens; auto: to suit the job
    # model
    dropout: Rate = 0.1  # dropout rate; unless set, a trained model's own, and 0 for dpo, reward and grpo
    bias: bool = False  # biases in linear layers and LayerNorm
    layer_sharing: bool = False  # consecutive blocks share weights, in model.layer_groups groups
    # budget
    max_iters: Count = 3000  # updates to make
    epochs: Positive | None = None  # in place of max_iters: passes over the training data
    max_tokens: Size | None = None  # in place of max_iters: tokens to train on
    tokens_per_param: Positive | None = None  # in place of max_iters: tokens per parameter of blocks and head
    max_minutes: Positive | None = None  # end after this much training time, with the rate decayed
    # optimiser
    optimizer: str = "adamw"  # muon leaves all but the blocks to AdamW
    learning_rate: Positive = 4e-4  # peak learning rate; auto: to suit the job
    embedding_lr: Positive | None = None  # peak rate of the embedding tables; null: learning_rate
    muon_lr: Positive = 0.02  # needs optimizer=muon: peak rate of the blocks' matrices
    ngram_lr: Positive | None = None  # needs optimizer=muon: the n-gram table gets Adagrad at this rate
    lr_multiplier: Positive = 1.0  # multiplies every rate, also those that `depth` sets
    momentum: Rate = 0.95  # needs optimizer=muon or sgd: momentum
    ns_steps: Size = 5  # needs optimizer=muon: Newton-Schulz steps in each update
    weight_decay: Amount = 0.0  # weight decay of matrices (lion: 0.015 unless set)
    beta1: Rate = 0.9  # needs optimizer=adamw or muon or lion: first-moment decay (lion: 0.95)
    beta2: Rate = 0.95  # needs optimizer=adamw or muon or lion: second-moment decay (lion: 0.98)
    grad_clip: Amount = 1.0  # largest gradient norm; 0: off
    # schedule
    lr_schedule: str = "cosine"  # shape of the learning rate after warm-up
    decay_lr: bool = True  # false: a constant rate, without warm-up
    warmup_iters: Count | None = None  # steps of linear warm-up; null or auto: 5% of the run, up to 2,000
    initial_lr: Amount | None = None  # for warmup_iters: the first step's rate; null: just above zero
    warmup_ratio: Weight | None = None  # warmup_iters as a share of the run
    lr_decay_iters: Size | None = None  # step at which the rate reaches min_lr; null: the last
    min_lr: Amount | None = None  # final learning rate; null: a tenth of the peak; other rates fall in proportion
    decay_fraction: Share = 0.2  # needs lr_schedule=warmup_stable_decay: share spent decaying
    restart_period: Size = 1000  # needs lr_schedule=cosine_with_restarts: steps in the first cycle
    restart_period_mul: float = Field(1.0, ge=1)  # needs lr_schedule=cosine_with_restarts: growth of each cycle
    polynomial_power: Positive = 2.0  # needs lr_schedule=polynomial: the exponent
    plateau_patience: Count = 2  # needs lr_schedule=reduce_lr_on_plateau: evaluations without gain allowed
    plateau_factor: float = Field(0.5, gt=0, lt=1)  # needs lr_schedule=reduce_lr_on_plateau: the rate's factor
    # system
    backend: Literal["auto", "nccl", "gloo"] = "auto"  # for ranks!=1: how they talk; auto: nccl on CUDA, else gloo
    device: Device = "auto"  # where to train; also cuda:N
    dtype: Dtype = "auto"  # auto: bfloat16 where native, else float16 on CUDA, else float32
    compile: Literal["auto"] | bool = "auto"  # torch.compile; auto: for pretraining that is long enough
    # output
    out_dir: str = Field("default", min_length=1)  # the run folder, inside outputs.pretrained_models unless absolute
    save_weights: bool = False  # also write the best weights alone, as best.safetensors
    train_or_dev: Literal["train", "dev"] = "train"  # train on data.train, or on the smaller data.dev
    plot: bool = True  # keep metrics.png current, if matplotlib is installed
    sample_tokens: Count = 200  # length of the sample printed at the end; 0: none
    objective: str = "pretrain"  # what is optimised

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @classmethod
    def with_defaults(cls, values: dict) -> dict:
        values |= {key: AUTO[key] for key in AUTO if values.get(key) == "auto"}
        lion = {"beta1": 0.95, "beta2": 0.98, "weight_decay": 0.015}
        return lion | values if values.get("optimizer") == "lion" else values


class RopeScaling(Section):
    """How rotary positions are stretched to a longer context."""

    type: Literal["linear", "dynamic", "yarn", "llama3"]
    factor: float = Field(ge=1)
    original_length: Size | None = None  # before stretching; null: the pretrained model's
    low_freq_factor: float = 1.0  # llama3 only
    high_freq_factor: float = 4.0


PRESETS: dict[str, dict] = {
    "llama": {},  # the defaults below
    "gpt2": {"norm": "layer", "positions": "learned", "mlp": "gelu"},
    "fast": {"norm": "plain", "mlp": "relu2", "qk_norm": True, "tie_embeddings": False, "zero_init": True,
             "token_shift": True, "ngram": 4},
    "gated": {"norm": "plain", "qk_norm": True, "tie_embeddings": False, "token_shift": 0.2, "gated_attention": True,
              "value_embedding": True, "key_shift": True},
}  # fmt: skip


class ModelConfig(Section):
    """The shape of the model, and the switches of model.py."""

    arch: str = "llama"  # a preset of the switches below, whose defaults are llama's
    depth: Size | None = None  # the size dial: sets layers, width, heads, rates and token budget
    n_layer: Size = 6  # blocks
    n_head: Size = 4  # attention heads
    n_kv_head: Size | None = None  # key and value heads; null: n_head
    n_embd: Size = 64  # width
    head_dim: Size | None = None  # width of one head; null: n_embd / n_head
    n_hidden: Size | None = None  # MLP width; null: 4 x n_embd, or for swiglu 8/3 x, rounded up to 64
    norm: Literal["rms", "layer", "plain"] = "rms"  # RMSNorm, LayerNorm, or LayerNorm without weights
    norm_eps: Positive = 1e-5  # added to the variance in every norm
    positions: Literal["rope", "learned"] = "rope"  # rotary positions, or a learned table
    rope_theta: float = Field(10000.0, gt=1)  # for positions=rope: base of the rotary wavelengths
    rope_scaling: RopeScaling | None = None  # a longer context: {type: linear|dynamic|yarn|llama3, factor: 4}
    mlp: Literal["swiglu", "gelu", "exact_gelu", "relu2"] = "swiglu"  # the MLP's activation; gelu is GPT-2's
    qk_norm: bool = False  # normalise each head's queries and keys
    qkv_bias: bool = False  # for bias=false: biases on queries, keys and values alone, as in Qwen2
    tie_embeddings: bool = True  # the head and the embedding are one matrix
    layer_groups: Size = 1  # needs layer_sharing: how many distinct blocks there are
    zero_init: bool = False  # start output projections at zero and scale the rest by width
    initializer_range: Positive = 0.02  # for zero_init=false: the standard deviation of initial weights
    token_shift: bool | Amount = False  # mix the previous position into each block's inputs, at first by this much
    key_shift: bool = False  # take part of each key from the previous position, in place of attention's token_shift
    gated_attention: bool = False  # normalise each head's output, and scale it by a learned gate
    value_embedding: bool = False  # add a second embedding of each token to every block's values
    ngram: int = Field(1, ge=1, le=8)  # also embed hashes of the last 2 to this many tokens; 1: off
    ngram_rows: Size = 8192  # for ngram!=1: rows in the table of those hashes
    recall: int = Field(0, ge=0, le=8)  # also embed what followed the last 1 to this many tokens earlier on; 0: off
    n_expert: Count = 0  # routed MLPs per block; 0: one dense MLP
    experts_per_token: Size = 2  # needs n_expert: how many of them each token uses
    aux_loss_coef: Amount = 0.01  # needs n_expert: weight of the load-balancing loss
    vision_encoder: str | None = None  # Hub id or folder of an image encoder, such as facebook/dinov2-small
    image_size: int = Field(224, ge=1, le=2048)  # needs vision_encoder: images are resized to this many pixels square

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_width(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_hidden or (-(-8 * self.n_embd // (3 * 64)) * 64 if self.mlp == "swiglu" else 4 * self.n_embd)

    @classmethod
    def with_defaults(cls, values: dict) -> dict:
        return PRESETS.get(str(values.get("arch")), {}) | values

    @model_validator(mode="after")
    def check_shape(self) -> Self:
        rotary, heads = self.positions == "rope", self.n_head
        check(self.head_dim or self.n_embd % heads == 0, f"n_embd={self.n_embd} must be a multiple of n_head={heads}")
        check(heads % self.kv_heads == 0, f"n_head={heads} must be a multiple of n_kv_head={self.n_kv_head}")
        check(not (rotary and self.head_width % 2), f"rotary positions need n_embd / n_head even: {self.head_width}")
        return self


class Architecture(ModelConfig):
    """All that model.py needs: the `model` section, plus what the tokenizer and other sections decide."""

    vocab_size: int
    block_size: Count
    bias: bool = False
    dropout: float = 0.0
    layer_sharing: bool = False
    reward_head: bool = False
    vision: dict | None = None  # the image encoder's own config, and how its input is normalised
    transformers: dict | None = None  # the config of a family that runs on transformers' modules instead
    new_tokens: list[int] = []  # ids that the base model never learnt, whose rows an adapter trains
    to_be_loaded: tuple = Field((), exclude=True)  # how the names begin of the matrices that need no initial values


class Reading(Section):
    """How data files are read."""

    format: Format = "auto"  # how to read the files; auto: by their names; lines: a document on each line
    token_dtype: TokenDtype = "auto"  # type of the ids in bare token files; auto: of a .bin, by its bytes
    text_field: str = "text"  # the field or column of a table that holds the text
    columns: dict[str, str] = {}  # fields that the files name otherwise, such as {prompt: query, completion: reply}
    separator: str = "<|endoftext|>"  # in a text file, a line of just this ends a document; empty: none does
    encoding: str = "utf-8"  # encoding of the data files that have no byte-order mark
    skip_bad_rows: bool = False  # count and skip rows that cannot be read, up to half of them


class DataConfig(Reading):
    """Which files are read, and how they become tokens."""

    train: Files = []  # file, folder, glob, URL or hf://datasets/...; none: Python's own documentation
    val: Files = []  # validation data; none: hold out val_fraction of train
    dev: Files = []  # for train_or_dev=dev: a smaller training set
    sources: dict[str, dict] = {}  # in place of train, a mixture: {NAME: {train, val, weight or share}}
    max_files: Size | Literal["auto"] | None = None  # read only the first files of train; auto: enough for max_tokens
    pinned: dict[str, str] = {}  # by URL or hf:// name, the version that this run reads; the launch fills it in
    val_fraction: Rate = 0.1  # for val=[]: share held out; 0: train without validation
    val_tokens: Size | None = None  # most tokens of text to validate on; null: all of val, or about 2M held out
    val_parts: Size = 64  # for val=[]: documents are held out at this many places; 1: at the end
    shuffle: bool = True  # false: rows come in the order of the files
    tokenizer: str = "gpt2"  # bpe is trained here; or any tiktoken encoding, Hub id or folder
    bpe_vocab_size: Count = Field(4096, ge=257)  # needs tokenizer=bpe: its number of tokens
    add_tokens: Names = []  # new tokens; the embedding and the head grow to hold them
    long_documents: Cutting = "keep"  # keep: one stream; else a row is a document's start, a random or each window
    mask_documents: bool = False  # attention stops at document boundaries
    chat_template: str = "auto"  # auto: the tokenizer's, or a simple one; or a Jinja file
    template_args: dict = {}  # defaults for the template's arguments, such as {enable_thinking: false}
    mask_prompt: bool = True  # only assistant tokens and their end token are targets
    pack: bool = True  # lay a batch's examples end to end instead of padding them; the loss is the same
    critical_tokens: Annotated[list[Count], CommaList] = []  # ids of the tokens that weigh critical_alpha as targets
    critical_alpha: Positive = 2.0  # for critical_tokens: their weight; the others weigh 1
    show_example: bool = False  # print one example with its trained tokens marked


class OutputsConfig(Section):
    """Where run folders and the cache are."""

    pretrained_models: str = "runs"  # the folder that holds run folders
    cache_dir: str | None = None  # token files and downloads; null: $TRAINLET_CACHE, or ~/.cache/trainlet


class ParallelConfig(Section):
    """How ranks share the memory of a run."""

    strategy: Sharding = "ddp"  # ranks shard nothing, optimiser state, also gradients, also weights, or all per node
    offload: bool = False  # needs strategy=zero2 or zero3 or hybrid: keep the shards in host memory
    activation_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    timeout: Positive = 600  # for ranks!=1: seconds to wait for another before giving up


class EvaluationConfig(Section):
    """What each evaluation does besides measuring the validation loss."""

    tasks: Files = []  # single-choice, HellaSwag, BLiMP or CORE files to score, or CORE's bundle
    target_loss: Positive | None = None  # a published validation loss, to show beside this run's
    few_shot: Count = 0  # needs tasks: solved questions shown before each single-choice question
    prompts: Files = []  # prompts, completed into the run's generations/ at each evaluation
    generation_tokens: Size = 64  # for prompts: most tokens in each completion
    generation_temperature: Amount = 0.0  # for prompts: their temperature; 0: always the likeliest token
    generation_top_k: Count = 0  # for generation_temperature: sample among this many tokens; 0: all
    generation_top_p: Share = 1.0  # for generation_temperature: or those that hold this much


class AdapterConfig(Section):
    """Training only part of a model: LoRA, quantising and freezing."""

    lora_rank: Count = 0  # rank of the LoRA matrices; 0: train the weights themselves
    lora_alpha: Positive = 16  # needs lora_rank: the adapter's output is scaled by lora_alpha / lora_rank
    lora_dropout: Rate = 0.0  # needs lora_rank: dropout on the adapter's input
    target_modules: Names = []  # needs lora_rank: layers to adapt, as q_proj,v_proj; none: all in the blocks
    pissa: bool = False  # needs lora_rank: start the adapter from the weights' principal components
    continue_adapter: bool = False  # go on training the adapter of the init_from run, not a new one on top
    quantize: Literal["4bit", "8bit", "hqq"] | None = None  # needs lora_rank: hold the base in fewer bits
    train_last_blocks: Count = 0  # train only this many blocks at the end; 0: all
    train_modules: Names = []  # train only these modules (and those blocks), such as lm_head,mlp
    freeze_decoder: bool = False  # needs vision_encoder: train no part of the language model
    freeze_encoder: bool = True  # needs vision_encoder: train no part of the image encoder


class DpoConfig(Section):
    """Read by objective=dpo."""

    beta: Positive = 0.1  # how closely the policy is held to the reference
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)  # share of the preferences assumed to be wrong
    ipo: bool = False  # use the IPO loss, on log-probabilities per token
    nll_loss_coef: Amount = 0.0  # weight of the chosen answer's mean negative log-likelihood


class RewardConfig(Section):
    """Read by objective=reward."""

    downscale_weight: bool = False  # start the new score head at a tenth of its usual size
    save_delta_scores: bool = False  # write each validation pair's margin to the run's margins/


class GrpoConfig(Section):
    """Read by objective=grpo."""

    reward_fn: Names = ["answer"]  # answer (the row's), FILE.py:FUNCTION, or a reward model's run; or several: a,b
    reward_weights: Annotated[list[float], CommaList] = []  # the weight of each reward in their sum; none: all 1
    group_size: int = Field(8, ge=2)  # completions per prompt
    grpo_steps: Size = 1  # updates per rollout
    clip_eps: Positive = 0.2  # for grpo_steps!=1: the probability ratio is clipped to 1 +- this
    kl_weight: Amount = 0.04  # weight of the KL to the starting model; 0 also spares its memory
    max_new_tokens: Size = 64  # most tokens in a completion
    temperature: Positive = 1.0  # temperature of sampling and of scoring
    top_k: Count = 0  # sample among this many likeliest tokens; 0: all
    top_p: Share = 1.0  # sample among the likeliest tokens that hold this much probability
    suppress_tokens: list[int] = []  # ids that are never sampled, such as [0, 2]


class DistillConfig(Section):
    """Read by objective=distill."""

    teacher: str | None = None  # run, folder or Hub id of the teacher; it must have the same vocabulary
    kd_coef: Weight = 0.4  # loss = (1 - this) x cross-entropy + this x KL(teacher, student)


class TrainerConfig(Section):
    """The whole of config.yaml. Objectives, adapters and strategies check their own keys further.

    A key may also be given, read and set without its section: `config.batch_size` is `config.training.batch_size`.
    """

    training: TrainingConfig
    model: ModelConfig
    data: DataConfig
    outputs: OutputsConfig
    parallel: ParallelConfig
    evaluation: EvaluationConfig
    adapter: AdapterConfig
    dpo: DpoConfig
    reward: RewardConfig
    grpo: GrpoConfig
    distill: DistillConfig

    @classmethod
    def with_defaults(cls, values: dict) -> dict:
        sections = {name: dict(values.pop(name, None) or {}) for name in SECTIONS}
        for name, value in values.items():
            sections[SECTION_OF.get(name, "training")][name] = value
        return sections

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self, SECTION_OF[name]), name) if name in SECTION_OF else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        BaseModel.__setattr__(getattr(self, SECTION_OF[name]) if name in SECTION_OF else self, name, value)


SECTIONS: dict[str, Any] = TrainerConfig.__annotations__
SECTION_OF = {key: name for name, section in reversed(SECTIONS.items()) for key in section.model_fields}


# ---- the size dial: everything that follows from `depth`. docs/performance.md has the figures behind these rules.


def dialled_shape(depth: int) -> dict:
    heads = depth // 2 if depth >= 12 and depth % 2 == 0 else depth
    shape = {"arch": "gated", "n_layer": depth, "n_embd": 64 * depth, "n_head": heads, "recall": 3}
    return shape | {"ngram": 3 if depth < 16 else 1, "n_hidden": None, "n_kv_head": None, "head_dim": None}


def dialled_training(config: TrainerConfig) -> dict:
    """These suit the width, the batch and the head in `config`, which need not be the dial's own."""
    scale = (config.n_embd / 128) ** -0.5 * (config.training.rows_per_step * config.block_size / 4096) ** 0.1
    # At width 128 and 4,096 tokens a step. An embedding that is also the head diverges at an embedding's rate.
    rates = {"muon_lr": 0.04, "learning_rate": 0.009, "embedding_lr": 0.009 if config.tie_embeddings else 0.35}
    rates = {name: float(f"{rate * scale:.3g}") for name, rate in rates.items()}
    table = {"ngram_rows": min(config.depth * 2**17, 2**28 // config.n_embd), "ngram_lr": 1.2}  # at most 1 GB
    optimizer = {"optimizer": "muon", "momentum": 0.85, "beta1": 0.5, "beta2": 0.99, "weight_decay": 0.0}
    optimizer["ns_steps"] = 3 if config.n_embd <= 256 else 5  # two more gain a narrow model little
    schedule = {"lr_schedule": "warmup_stable_decay", "warmup_iters": 0, "decay_fraction": 0.7, "min_lr": 0}
    return rates | table | optimizer | schedule | {"lr_decay_iters": None, "tokens_per_param": 20}
