"""The run folder: which config a launch ends up with, what it starts from, and who may write there."""

import json
import os
import re
import shlex
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from engine import settings
from engine.checkpoint import Checkpoint, discard, find_checkpoint, saved_steps
from engine.pretrained import Weights, read_vision
from engine.settings import Settings, flatten, make_config, merge, read_recipe, show
from engine.source import RUN_FORMAT, Source, no_run, open_source, pin, read_record, run_folder
from trainer_config import Architecture, ModelConfig, TrainerConfig
from utils import UserError, command, gather, hub_folder, rank, say, world_size, write_atomically

THIS_LAUNCH_ONLY = ("training.eval_only", "training.dry_run", "training.overwrite", "data.show_example")
# What the saved weights, optimiser state and tokenizer depend on.
FIXED = re.compile(
    r"model\.(?!aux_loss_coef).*|adapter\.(?!lora_dropout).*|distill\.teacher|grpo\.group_size"
    r"|training\.(bias|layer_sharing|block_size|objective|optimizer)"
    r"|data\.(tokenizer|bpe_vocab_size|add_tokens|chat_template)"
)
ADJUSTABLE = ("rope_scaling", "rope_theta", "aux_loss_coef", "vision_encoder", "image_size")  # on a trained model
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

    def begin(self, arch: Architecture, vocabulary: str, data: str, step: int, partial: bool) -> None:
        """Write the folder. This comes last in set-up, so that a launch that fails leaves it as it was."""
        if self.record.get("data", data) != data:
            say("warning: the training data differs from what this run has used so far, so the resume is not exact")
        self.record |= {"architecture": arch.model_dump(), "data": data, "partial": partial}
        gather(None)  # every rank has read the folder
        if rank() == 0 and self.writes:
            self.claim()
            if not (self.resumed or self.config.training.overwrite) and saved_steps(self.folder):
                raise UserError(f"another launch has begun a run in {self.folder}; choose another out_dir")
            self.tidy(step)
            write_atomically(self.folder / "run.json", json.dumps(self.record, indent=1))
            write_atomically(self.folder / "config.yaml", dump(self.config))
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

    def commands(self) -> dict[str, str]:
        """What to type next."""
        usual = self.config.outputs.pretrained_models == "runs"
        where = shlex.quote(f"out_dir={self.config.training.out_dir if usual else self.folder.resolve()}")
        train = command("train")
        if world_size() > 1:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            nodes = "--standalone" if ranks == world_size() else f"--nnodes={world_size() // ranks} RENDEZVOUS_FLAGS"
            script = train.removeprefix("python ") if train.startswith("python ") else f"-m {train}"
            train = f"torchrun {nodes} --nproc_per_node={ranks} {script}"
        return {"sample": f"{command('sample')} {where}", "resume": f"{train} init_from=resume {where}"}


def dump(config: TrainerConfig) -> str:
    sections = config.model_dump()
    training = sections["training"]
    if training["epochs"] or training["max_tokens"] or training["tokens_per_param"]:
        del training["max_iters"]  # it follows from them
    if training["warmup_ratio"] is not None:
        del training["warmup_iters"]
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)


def open_run(argv: list[str], usage: str | None = None, writes: bool = True) -> Run:
    """Settle the config from the recipe, the arguments and, on a resume, the run itself."""
    keys = "\n\n".join(f"{name}:\n{settings.describe(section)}" for name, section in settings.SECTIONS.items())
    settings.exit_with_help(argv, f"{usage}\n{keys}")
    recipes, pairs = settings.split_arguments(argv)
    paths = [settings.find_recipe(name) for name in recipes or ["config.yaml"]]
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} are both given as the recipe; keep one")
    recipe, overrides = read_recipe(paths[0]), settings.read_overrides(pairs)
    given = recipe | overrides
    place = make_config(
        {
            key: given[key]
            for key in ("training.out_dir", "outputs.pretrained_models", "training.init_from")
            if key in given
        }
    )
    root, init_from = place.outputs.pretrained_models, place.training.init_from
    folder = run_folder(place.training.out_dir, root)
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and not overrides.get("training.overwrite")
    if init_from == "resume" and not (folder / "config.yaml").exists():
        raise no_run(folder, root)
    if init_from == "resume" or (saved_steps(folder) and (init_from == "auto" or restarted)):
        run = resumed_run(folder, paths[0] if recipes else None, overrides, place)
    else:
        if init_from == "auto":  # nothing to resume: start as the recipe says
            first = recipe.get("training.init_from", "scratch")
            overrides["training.init_from"] = "scratch" if first in ("auto", "resume") else first
        origins = {key: f"{paths[0]}: " for key in recipe.keys() - overrides.keys()}
        run = fresh_run(folder, merge(recipe, overrides), overrides, origins)
        settings.check_effect(run.config, recipe, overrides)
        run.record |= {"recipe": str(paths[0].resolve()), "recipe_values": recipe}
    cfg = run.config.training
    run.writes = writes and not (cfg.eval_only or cfg.dry_run)
    if run.writes and not run.resumed and saved_steps(folder) and not cfg.overwrite:
        raise UserError(f"{folder} already holds a run; pass init_from=resume, another out_dir, or overwrite=true")
    if run.writes and not (folder / "run.json").exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds files that are not a run; choose another out_dir")
    if (folder / "run.json").exists():
        run.claim()
    return run


def fresh_run(folder: Path, given: Settings, overrides: Settings, origins: dict[str, str]) -> Run:
    record = {"format": RUN_FORMAT, "id": uuid.uuid4().hex[:12], "cwd": os.getcwd()}
    name = given.get("training.init_from", "scratch")
    if name == "scratch":
        config = make_config(given, origins)
        if config.adapter.lora_rank or config.adapter.continue_adapter:
            raise UserError("an adapter needs a trained model under it; set init_from=RUN_OR_HUB_ID")
        return Run(folder, config, record)
    start = open_source(name, given.get("outputs.pretrained_models", "runs"))
    if start.folder.resolve() == folder.resolve() and not given.get("training.eval_only"):
        raise UserError(f"{folder} is both init_from and out_dir; use init_from=resume, or another out_dir")
    theirs = start.arch.model_dump()
    inherited = {f"model.{key}": theirs[key] for key in ModelConfig.model_fields} | {"model.depth": None}
    inherited |= {"training.bias": theirs["bias"], "training.layer_sharing": theirs["layer_sharing"]}
    inherited["data.tokenizer"] = start.config.data.tokenizer if start.config else name
    adjustable = tuple(f"model.{key}" for key in (ADJUSTABLE[:3] if start.arch.vision else ADJUSTABLE))
    if make_config({"adapter.continue_adapter": given.get("adapter.continue_adapter", False)}).adapter.continue_adapter:
        if not (start.adapter and start.config):
            raise UserError(f"continue_adapter needs a LoRA run as init_from, and {name} is none")
        shape = ("lora_rank", "lora_alpha", "target_modules", "pissa")
        inherited |= {f"adapter.{key}": getattr(start.config.adapter, key) for key in shape}
    inherited = {key: value for key, value in inherited.items() if not (key in given and key.startswith(adjustable))}
    given = {key: value for key, value in given.items() if key not in inherited}
    config = make_config(inherited | given, origins)
    if asked := {key: value for key, value in overrides.items() if key in inherited}:
        for key, value in flatten(make_config(inherited | given | asked)).items():
            if key in asked and value != inherited[key]:
                raise UserError(f"{key}={show(value)} cannot apply, as {name} has {show(inherited[key])}; drop it")
    say(f"starting from {start.checkpoint or name}, which brings its own shape and tokenizer")
    return Run(folder, config, record, start=start)


def resumed_run(folder: Path, recipe_path: Path | None, overrides: Settings, place: TrainerConfig) -> Run:
    record = read_record(folder)
    stored = {key: value for key, value in read_recipe(folder / "config.yaml").items() if key not in THIS_LAUNCH_ONLY}
    path, old = (recipe_path or Path(record["recipe"])).resolve(), record["recipe_values"]
    recipe = read_recipe(path) if path.exists() else old
    edits = {key: value for key, value in recipe.items() if key not in old or old[key] != value}
    removed = old.keys() - recipe.keys() if str(path) == record["recipe"] else set()
    layers = [{key: value for key, value in stored.items() if key not in removed}]
    for layer in (edits, overrides):  # the dial was applied at the first launch
        layers.append({k: v for k, v in layer.items() if k != "model.depth" or str(v) != stored.get(k)})
    where = {"training.out_dir": place.training.out_dir, "outputs.pretrained_models": place.outputs.pretrained_models}
    where["training.init_from"] = stored["training.init_from"]
    config = make_config(merge(*layers, where), {key: f"{path}: " for key in edits})
    before = flatten(make_config(stored | where))
    changes = {
        key: value for key, value in flatten(config).items() if value != before[key] and key not in THIS_LAUNCH_ONLY
    }
    for key, value in changes.items():
        if FIXED.fullmatch(key):
            raise UserError(
                f"{key} cannot change from {show(before[key])} to {show(value)} in a resume; start a new run"
            )
    settings.check_effect(config, {}, {key: overrides[key] for key in overrides if key in changes})
    for key, value in changes.items():
        say(f"{key}: {show(before[key])} -> {show(value)}")
    if path.parent != folder.resolve():
        record |= {"recipe": str(path), "recipe_values": recipe}
    find_moved_files(config, Path(record["cwd"]))
    if not saved_steps(folder):
        say(f"{folder} has no checkpoint yet, so it starts from the beginning")
        run = fresh_run(folder, merge(*layers, where), {}, {})
        run.record |= {key: record[key] for key in ("id", "recipe", "recipe_values", "cwd")}
        find_moved_files(run.config, Path(record["cwd"]))
        return run
    return Run(
        folder, config, record, resumed=True, start=open_source(str(folder / "base")) if record["partial"] else None
    )


def find_moved_files(config: TrainerConfig, first_cwd: Path) -> None:
    """A relative path that leads nowhere from here is taken from where the run was first launched."""

    def found(name: str) -> str:
        head = re.split(r"[*?\[:]", name)[0]
        head = head if head == name or name[len(head)] == ":" else os.path.dirname(head)
        return str(first_cwd / name) if not Path(head).exists() and (first_cwd / head).exists() else name

    data, judged = config.data, config.evaluation
    mixed = [files for source in data.sources.values() for files in (source.train, source.val, source.dev)]
    for files in (data.train, data.val, data.dev, *mixed, judged.tasks, judged.prompts):
        files[:] = map(found, files)
    config.grpo.reward_fn = found(config.grpo.reward_fn)
