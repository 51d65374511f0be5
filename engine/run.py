"""The run folder: what is written there, by whom, and which other models it holds on to."""

import json
import os
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from engine.checkpoint import Checkpoint, State, discard, find_checkpoint, saved_steps
from engine.source import Source, open_source, pin
from hf.pretrained import read_vision
from storage.atomic import write_atomically
from storage.download import hub_folder
from storage.tensors import Weights
from trainer_config import Architecture, TrainerConfig
from utils import UserError, command, gather, rank, say, world_size

OWN_FOLDERS = ("checkpoints", "base", "teacher", "reward_model", "generations", "margins", "samples")
OWN_FILES = ("metrics.jsonl", "metrics.png", "best.safetensors")


@dataclass
class Run:
    folder: Path
    config: TrainerConfig
    record: dict[str, Any]  # run.json
    resumed: bool = False
    start: Source | None = None  # the model that the run began from, if this launch needs it
    encoder: Weights = field(default_factory=dict)  # a new image encoder's weights
    pinned: dict[str, Source] = field(default_factory=dict)
    borrowed: frozenset[str] = frozenset()  # frozen weights of the starting model, which checkpoints leave out
    lock: Any = None
    writes: bool = True

    @property
    def origin(self) -> tuple[str, Path] | None:
        """The name and folder of the model whose tokenizer this run uses."""
        return ("", self.folder) if self.resumed else (self.start.name, self.start.folder) if self.start else None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        if self.lock:
            self.lock.release()

    def keep(self, role: str, name: str = "") -> Source:
        """A model that the run depends on. Every resume gets the one that the first launch got."""
        if self.resumed and (self.folder / role).exists():
            return open_source(str(self.folder / role))
        if role in self.pinned:
            return self.pinned[role]
        source = open_source(name, self.config.outputs.pretrained_models) if name else self.start
        if source is None:
            raise UserError(
                f"objective={self.config.training.objective} needs a trained model; set init_from=RUN_OR_HUB_ID"
            )
        if source.folder.resolve() == self.folder.resolve():
            raise UserError(f"{self.folder} cannot be both the {role} and out_dir; choose another out_dir")
        self.pinned[role] = source
        return source

    def architecture(self, vocab_size: int) -> Architecture:
        cfg, model = self.config.training, self.config.model
        if self.resumed:
            return Architecture(
                **self.record["architecture"] | {"dropout": cfg.dropout, "aux_loss_coef": model.aux_loss_coef}
            )
        arch = Architecture(
            **model.model_dump(), vocab_size=vocab_size, block_size=cfg.block_size, bias=cfg.bias, dropout=cfg.dropout,
            layer_sharing=cfg.layer_sharing, reward_head=cfg.objective == "reward",
        )  # fmt: skip
        context = cfg.block_size
        if self.start:
            context, arch.vision = self.start.arch.block_size, self.start.arch.vision
            if cfg.block_size > context and arch.positions == "learned":
                raise UserError(f"{self.start.name} knows {context} positions; set block_size={context} or less")
            if cfg.block_size > context and not arch.rope_scaling:
                say(f"note: {self.start.name} was trained on {context} positions; model.rope_scaling may help")
            arch.block_size, arch.vocab_size = max(context, cfg.block_size), max(vocab_size, self.start.arch.vocab_size)
        if arch.rope_scaling and not arch.rope_scaling.original_length:
            arch.rope_scaling.original_length = context
        if model.vision_encoder and not arch.vision:
            arch.vision, self.encoder = read_vision(
                hub_folder(model.vision_encoder), model.vision_encoder, model.image_size
            )
        return arch

    def last_checkpoint(self) -> Checkpoint | None:
        if not self.resumed:
            return None
        return gather(find_checkpoint(self.folder, "last", ("model", "optim")) if rank() == 0 else None)[0]

    def claim(self) -> None:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        if rank() == 0 and self.writes and self.lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self.lock = FileLock(self.folder / ".lock")
                self.lock.acquire(timeout=2)  # a killed predecessor may still be on its way out
            except Timeout:
                raise UserError(
                    f"another process is training in {self.folder}; stop it, or choose another out_dir"
                ) from None

    def begin(self, arch: Architecture, vocabulary: str, data: str, step: int) -> None:
        """Write the folder. This comes last in set-up, so that a launch that fails leaves it as it was."""
        if self.record.get("data", data) != data:
            say("warning: the training data differs from what this run has used so far, so the resume is not exact")
        self.record |= {"architecture": arch.model_dump(), "data": data, "partial": bool(self.borrowed)}
        sections = resolved(self.config)
        self.record["settings"] = {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}
        gather(None)  # every rank has read the folder
        if rank() == 0 and self.writes:
            self.claim()
            if not (self.resumed or self.config.training.overwrite) and saved_steps(self.folder):
                raise UserError(f"another launch has begun a run in {self.folder}; choose another out_dir")
            self.tidy(step)
            (self.folder / "config.yaml").unlink(missing_ok=True)  # or a kill here would make the old one look edited
            write_atomically(self.folder / "run.json", json.dumps(self.record, indent=1))
            write_atomically(self.folder / "config.yaml", yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))
            write_atomically(self.folder / "vocabulary.json", vocabulary)
            for role, source in self.pinned.items():
                pin(source, self.folder / f".{role}.tmp")
                (self.folder / f".{role}.tmp").rename(self.folder / role)
        gather(None)

    def tidy(self, step: int) -> None:
        """Remove what a kill left half-written, and on a fresh start the run before."""
        for path in [
            *self.folder.glob(".*.tmp"),
            *self.folder.glob("checkpoints/.*.tmp"),
            *self.folder.glob(".tmp*"),
            *self.folder.glob("checkpoints/*/.*.tmp"),
        ]:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if not self.resumed:
            for name in OWN_FOLDERS:
                if (self.folder / name).exists():
                    discard(self.folder / name)
            for name in OWN_FILES:
                (self.folder / name).unlink(missing_ok=True)
        for later, path in saved_steps(self.folder).items():
            if later > step:  # it failed its check; keep it for a rescue by hand
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(path.with_suffix(".damaged"))

    def say_what_next(self, state: State, finished: bool) -> None:
        cfg = self.config.training
        usual = self.config.outputs.pretrained_models == "runs"
        where = shlex.quote(f"out_dir={self.config.training.out_dir if usual else self.folder.resolve()}")
        train = command("train")
        if world_size() > 1:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            nodes = "--standalone" if ranks == world_size() else f"--nnodes={world_size() // ranks} RENDEZVOUS_FLAGS"
            script = train.removeprefix("python ") if train.startswith("python ") else f"-m {train}"
            train = f"torchrun {nodes} --nproc_per_node={ranks} {script}"
        more = f" max_iters={2 * state.step}" if state.step >= cfg.max_iters else ""
        if finished and not more:
            more = f" max_minutes={2 * (cfg.max_minutes or 0):g}"
        say(f"saved step {state.step} in {self.folder}")
        use = f"sample:  {command('sample')} {where}"
        if cfg.objective == "reward":
            use = f"score:   {command('evaluate')} {where} score=FILE"
        say(f"{use}\nresume:  {train} init_from=resume {where}{more}")


def resolved(config: TrainerConfig) -> dict[str, dict[str, Any]]:
    """Every setting by section, but for those that follow from others."""
    sections = config.model_dump()
    training = sections["training"]
    if training["epochs"] or training["max_tokens"] or training["tokens_per_param"]:
        del training["max_iters"]
    if training["warmup_ratio"] is not None:
        del training["warmup_iters"]
    return sections
