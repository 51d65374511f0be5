"""What every objective shares: a model that may be pretrained, adapted or sharded; data; and how it is evaluated."""

import json
from typing import Any

import torch
from torch import Tensor

from checkpoint import State
from data.batch import bucketed
from data.order import Batch, Dataset
from data.sources import data_sources
from data.tokenizer import Tokenizer, read_tokenizer
from data.vocabulary import run_tokenizer
from engine.build import (
    blank_model,
    build_model,
    frozen_model,
    frozen_weights,
    gathered_weights,
    keep_logits_exact,
    multiplied_params,
)
from engine.means import Sums
from engine.pinning import KeptModels
from engine.sharding import is_sharded, reshard
from engine.source import TrainedModel, trains_whole_decoder
from metrics import means
from model import Model
from objectives.balance import auxiliary_loss
from objectives.defaults import JobDefaults
from objectives.judge import Judge
from options import SamplingOptions
from resume import is_adapter
from sample import stream_text
from settings import Launch
from train import Task, architecture
from trainer_config import TrainerConfig
from utils import UserError, gather, optional, rank, require, say, write_atomically


def new_architecture(config: TrainerConfig, start: TrainedModel | None, tokenizer: Tokenizer) -> dict:
    """What a new run's Architecture has besides the config's own values."""
    if 0 < config.n_expert < config.experts_per_token:
        raise UserError("experts_per_token is above n_expert; lower it")
    if config.rope_scaling and config.positions == "learned":
        raise UserError("rope_scaling needs rotary positions, and this model's are learned")
    values: dict = {"vocab_size": tokenizer.padded_size}
    context = start.arch.block_size if start else config.block_size
    if start:
        values = start.arch.model_dump(include={"transformers", "vision"})
        values["vocab_size"] = max(tokenizer.size, start.arch.vocab_size)
        values["block_size"] = max(context, config.block_size)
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
        values["vision"] = require("hf.transformers_source:describe_encoder")(config.vision_encoder, config.image_size)
    return values


class Objective(Task):
    """An objective supplies `load_data`, `collate` and `loss`. The loop does the rest, and never asks which it has.

    `collate` may be given no rows. `loss` gives a sum over `batch.count`, from one call of the model, and sums to log.
    """

    reads = "conversations"  # or "text", or "either"
    section = ""  # of the config, if it has one of its own
    defaults: dict = {}  # by "section.key", in place of trainer_config.py's
    weighs_tokens = True  # whether mask_prompt and critical_tokens reach its loss
    sees_images = False
    reward_head = False  # whether its model ends in one score, in place of logits
    notes_folder = "samples"  # where an evaluation writes what `score` has added to `self.notes`

    def __init__(self, launch: Launch, device: torch.device, dtype: str) -> None:
        config, origin = launch.config, launch.origin
        self.launch, self.config, self.device, self.dtype = launch, config, device, dtype
        self.run = KeptModels(launch)
        self.fixed_shapes = self.data_kind(config) == "text" and not config.quantize
        self.sources = data_sources(config, is_new=not origin)
        self.chat = self.reads_conversations()
        start, defaults = launch.start, JobDefaults(launch, self.chat)
        defaults.before_reading(self.defaults)
        self.tokenizer = read_tokenizer(origin) if origin else run_tokenizer(config, self.sources, start, self.chat)
        new = {} if origin else new_architecture(config, start, self.tokenizer)
        self.arch = architecture(launch, **new, reward_head=self.reward_head)
        if self.arch.transformers:
            say(f"running on transformers' modules, as model.py lacks {self.arch.transformers['lack']}")
        elif start:
            say("running on model.py")
        if self.chat and start and not trains_whole_decoder(config.adapter):
            self.arch.new_tokens = require("hf.new_tokens:tokens_to_train")(start, self.tokenizer, config)
        self.data = self.load_data()
        defaults.after_reading(self.data, self.arch)
        self.pack_to = config.block_size if config.pack else 0  # see data.batch.collate
        self.judge = None
        if config.tasks or config.prompts:
            self.judge = Judge(config.evaluation, self.tokenizer, config.block_size, config.encoding)
        self.notes: list[dict] = []

    @classmethod
    def data_kind(cls, config: TrainerConfig) -> str:
        """One class serves as both `pretrain` and `sft`, and only the name tells which data it gets."""
        return "text" if config.objective == "pretrain" else cls.reads

    def reads_conversations(self) -> bool:
        return self.data_kind(self.config) == "conversations"

    def load_data(self) -> Dataset:
        """The place to refuse a config that it cannot run, and to `self.run.keep` a model that it needs."""
        raise NotImplementedError

    def make_model(self, checkpoint: Any) -> None:
        start = self.run.start
        model = self.model = build_model(self.arch, self.config, start, checkpoint, self.device, self.dtype)
        self.multiplied_params = multiplied_params(blank_model(self.arch) if self.config.lora_rank else model)
        self.frozen = frozen_weights(model, start) if start else []
        if self.frozen:
            self.run.keep("base")
        self.attach(model)

    def attach(self, model: Model) -> None:
        """Called once the model is built. The place to load a reference or a teacher."""

    def reference_model(self) -> Model:
        """The policy as it was before the first step. Under a new LoRA adapter its weights are still there to share."""
        policy, config, weights = self.model, self.config, self.run.keep("base").weights
        trained = [name for name, weight in policy.named_parameters() if weight.requires_grad]
        only_adapter = trained and all(map(is_adapter, trained))  # a model loaded to be judged trains nothing
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed % 2**64)  # so new weights start as the policy's did
            if not only_adapter or config.pissa or config.continue_adapter or is_sharded(config):
                return frozen_model(policy.arch, weights, self.device, self.dtype)
            reference = blank_model(policy.arch).eval()
        for name, buffer in reference.named_buffers():
            buffer.data = (weights[name]() if name in weights else buffer.data).to(self.device)
        for name, part in list(reference.named_modules(remove_duplicate=False)):
            theirs = policy.get_submodule(name)
            theirs = getattr(theirs, "base_layer", theirs)
            if isinstance(theirs, torch.nn.Linear):  # it may be quantised
                reference.set_submodule(name, theirs)
            else:
                part._parameters = theirs._parameters
        keep_logits_exact(reference)
        return reference

    def begin(self) -> None:
        self.run.write()

    def next_step(self, state: State) -> list[Batch]:
        """This rank's micro-batches of the next update. What a resume needs goes into `state.objective`."""
        return self.shaped(super().next_step(state))

    def shaped(self, batches: list[Batch]) -> list[Batch]:
        """A compiled run wants few shapes."""
        return list(map(bucketed, batches)) if self.config.compile is True and not self.fixed_shapes else batches

    def balanced(self, loss: Tensor, routings: list[Tensor], batch: Batch, sums: Sums) -> tuple[Tensor, Sums]:
        """What `loss` returns: the loss is logged as it is, and the experts' auxiliary loss is added for training."""
        sums = {"loss": (loss.detach(), batch.count)} | sums
        if not routings:
            return loss, sums
        auxiliary, more_sums = auxiliary_loss(routings, batch, self.arch.experts_per_token)
        return loss + self.arch.aux_loss_coef * auxiliary, sums | more_sums

    def score(self, rows: list) -> Sums:
        """The validation sums of some rows."""
        return self.loss(self.model, self.collate(rows).to(self.device))[1]

    def mean_scores(self, split: dict, prefix: str) -> dict:
        """A named source also gets means of its own. Training rows are no more than there are validation rows."""
        most = max(map(len, self.data.val.values()), default=torch.inf)
        many = []
        for name, rows in split.items():
            for sums in self.scores(rows, int(min(most, self.row_count(rows)))):
                many += [sums, {f"{key}/{name}": sums[key] for key in sums if name and "/" not in key}]
        return means(many, prefix)

    def evaluate(self, step: int) -> dict:
        with self.evaluating():
            results = self.mean_scores(self.data.train, "eval_train/") if self.config.eval_train else {}
            self.notes = []
            results = self.mean_scores(self.data.val, "val/") | results
            if self.config.target_loss:
                results["val/target"] = self.config.target_loss
            self.write_rows(self.notes_folder, step, sum(gather(self.notes), []))
            reshard(self.model)
            if self.judge:
                model = self.whole_model()
                results |= self.judge.score_tasks(model)
                if rank() == 0:
                    self.write_rows("generations", step, self.judge.complete_prompts(model))
        return results

    def whole_model(self) -> Model:
        """One to generate with. Ranks finish at different lengths, which would deadlock FSDP, so that gets a copy."""
        if not is_sharded(self.config):
            return self.model
        return frozen_model(self.arch, gathered_weights(self.model, self.config.adapter), self.device, self.dtype)

    def write_rows(self, subfolder: str, step: int, rows: list[dict]) -> None:
        """What an evaluation produced, as JSON Lines."""
        folder = self.launch.folder / subfolder
        if rows and rank() == 0 and not self.config.eval_only:
            with optional(f"saving the {subfolder} of step {step}"):
                folder.mkdir(exist_ok=True)
                lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                write_atomically(folder / f"step-{step:08d}.jsonl", lines)

    def sample(self) -> str:
        """Continue the start of the validation data, or answer its first prompt."""
        if self.reward_head or self.arch.vision or is_sharded(self.config):
            return ""
        row = next(iter((self.data.val or self.data.train).values())).get(0, 0)
        prompt = (row[0][0].ids[: int(row[0][0].weights.argmax()) or None] if self.chat else row[:8]).tolist()
        how = SamplingOptions(max_new_tokens=self.config.sample_tokens, seed=self.config.seed)
        return self.tokenizer.decode(prompt).rstrip("\ufffd") + "".join(
            stream_text(self.model, self.tokenizer, prompt, how)
        )
