"""The run folder: what is written there, by whom, and which other models it holds on to."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from engine.architecture import new_architecture
from engine.checkpoint import Checkpoint, State, find_checkpoint, saved_steps
from engine.overwriting import OWN_NAME, PATIENCE, drop_unsaved, has_weights, restore_replaced, set_aside
from engine.provenance import code_marks, note_launch, say_what_changed
from storage.atomic import clear_scratch, remove, replacing, write_atomically
from storage.locks import locked
from storage.trained import TrainedModel
from trainer_config import Architecture, TrainerConfig
from utils import UserError, gather, rank, say, warn


@dataclass(frozen=True)
class Run:
    """One launch: its folder, its config, and what it starts from. It holds the folder's lock until it is closed."""

    folder: Path
    config: TrainerConfig
    record: dict[str, Any]  # what run.json carries over from launch to launch
    resumed: bool
    start: TrainedModel | None  # the model that the run began from, if this launch needs it
    writes: bool
    command: list[str] = field(default_factory=list)  # train.py's arguments
    parent: Checkpoint | None = None  # where a fork starts, until it has a checkpoint of its own
    locks: list[ExitStack] = field(default_factory=list)  # the folder's, once it is claimed
    kept: dict[str, TrainedModel] = field(default_factory=dict)  # by role, what `keep` was asked for

    @property
    def continues(self) -> Path | None:
        """The folder of the run that this launch goes on with: its own, or a fork's parent."""
        if self.parent:
            return self.parent.folder.parent.parent
        return self.folder if self.resumed else None

    @property
    def origin(self) -> tuple[str, Path] | None:
        """The name and folder of the model whose tokenizer this run uses."""
        if self.continues:
            return "", self.continues
        return (self.start.name, self.start.folder) if self.start else None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.locks:
            with self.locks.pop():
                if restore_replaced(self.folder) and isinstance(error, UserError):
                    advice = "a resume would now go on with the earlier run; repeat this launch instead, with that fix"
                    raise UserError(*error.args, advice) from None

    def keep(self, role: str, name: str = "") -> TrainedModel:
        """The model `name`, or else the starting model. Every resume gets the one that the first launch got."""
        from engine.source import open_source

        if self.resumed and (self.folder / role).exists():
            return open_source(str(self.folder / role))
        if role in self.kept:
            return self.kept[role]
        if self.continues and (self.continues / role).exists():
            self.kept[role] = open_source(str(self.continues / role))
            return self.kept[role]
        source = open_source(name, self.config.outputs.pretrained_models) if name else self.start
        if source is None:
            raise UserError("this objective needs a trained model; set init_from=RUN_OR_HUB_ID")
        if not self.resumed and any(folder.is_relative_to(self.folder.resolve()) for folder in source.folders()):
            raise UserError(f"{self.folder} cannot be both the {role} and out_dir; choose another out_dir")
        self.kept[role] = source
        return source

    def architecture(self, vocab_size: int, reward_head: bool) -> Architecture:
        if not self.continues:
            return new_architecture(self.config, self.start, vocab_size, reward_head)
        adjustable = {"dropout": self.config.training.dropout, "aux_loss_coef": self.config.model.aux_loss_coef}
        return Architecture(**self.record["architecture"] | adjustable)

    def last_checkpoint(self) -> Checkpoint | None:
        if not self.resumed:
            return self.parent
        return gather(find_checkpoint(self.folder, "last", ("model", "optim")) if rank() == 0 else None)[0]

    def finished_steps(self, state: State) -> list[int]:
        """The steps at which the run has met its budget, before that was raised. Their checkpoints are kept."""
        if not self.resumed:
            return []
        before = self.record["settings"]
        last_step = self.record.get("last_step", before.get("training.max_iters"))
        spent = state.evaluated if last_step is None else state.step == last_step
        late = state.seconds >= 60 * (before.get("training.max_minutes") or float("inf"))
        return sorted({*self.record.get("finished_steps", []), *([state.step] if spent or late else [])})

    def kept_steps(self, state: State) -> list[int]:
        """Those whose checkpoints are never removed. A step that was once kept stays so, whatever a resume says."""
        earlier = [step for step in self.record.get("kept_steps", []) if step <= state.step]
        return sorted({*self.finished_steps(state), *earlier, *self.config.training.keep_steps})

    def claim(self) -> None:
        """The system drops the lock when its process dies, so a killed run leaves none behind."""
        if rank() == 0 and self.writes and not self.locks:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = ExitStack()
            try:
                lock.enter_context(locked(self.folder / ".lock", PATIENCE))
            except TimeoutError:
                raise UserError(
                    f"another process is training in {self.folder}; stop it, or choose another out_dir"
                ) from None
            self.locks.append(lock)

    def begin(self, arch: Architecture, vocabulary: str, facts: dict[str, Any], state: State, partial: bool) -> None:
        """Write the folder. This comes last in set-up, so that a launch that fails leaves it as it was.

        `facts` are for run.json. The checkpoints of a `partial` run leave frozen weights to its base.
        """
        if self.record.get("data", facts["data"]) != facts["data"]:
            say("warning: the training data differs from what this run has used so far, so the resume is not exact")
        code = code_marks()
        say_what_changed(self.record.get("code", {}), code)
        finished = self.finished_steps(state)
        if state.step in finished and state.step < facts["last_step"]:
            say(f"the run had finished at step {state.step}, so that checkpoint is kept for good")
        if partial:
            self.keep("base")
        sections = resolved(self.config)
        settings = {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}
        record = self.record | facts | {"architecture": arch.model_dump(), "settings": settings, "code": code}
        record |= {"finished_steps": finished, "kept_steps": self.kept_steps(state)}
        record["partial"] = partial or self.record.get("partial", False)  # older checkpoints may still need the base
        gather(None)  # every rank has read the folder
        if rank() == 0 and self.writes:
            self.claim()
            if not (self.resumed or self.config.training.overwrite) and has_weights(self.folder):
                raise UserError(f"another launch has begun a run in {self.folder}; choose another out_dir")
            self.tidy(state.step)
            self.write_settings(
                json.dumps(record, indent=1), yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
            )
            if not self.resumed:
                write_atomically(self.folder / "vocabulary.json", vocabulary)
                drop_unsaved(self.folder)
            if self.parent:
                from engine.fork import copy_metrics

                copy_metrics(self.parent, self.folder)
            note_launch(self.folder, self.command, state.step, facts["data"])
            for role, source in self.kept.items():
                from engine.pinning import note_holder, pin

                note_holder(self.folder)
                with replacing(self.folder / role) as scratch:
                    pin(source, scratch)
        gather(None)

    def write_settings(self, record: str, config: str) -> None:
        """Both are written before either takes its place, so a full disk changes neither."""
        files = [("run.json", record), ("config.yaml", config)]
        # The second is renamed first. A new folder needs run.json first, to be known as a run. A resume needs it last,
        # or after a kill the old config.yaml would look like an edit that undoes this launch's changes.
        (last, last_text), (first, first_text) = files if self.resumed else reversed(files)
        with replacing(self.folder / last) as scratch:
            scratch.write_text(last_text, "utf-8")
            write_atomically(self.folder / first, first_text)

    def write_rows(self, subfolder: str, step: int, rows: list[dict[str, Any]]) -> None:
        """What an evaluation produced, as JSON Lines. The run goes on if they cannot be written."""
        if rows and rank() == 0 and self.writes:
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            try:
                (self.folder / subfolder).mkdir(exist_ok=True)
                write_atomically(self.folder / subfolder / f"step-{step:08d}.jsonl", lines)
            except (OSError, UserError) as error:
                warn(f"the {subfolder} of step {step} are not saved: {error}")

    def tidy(self, step: int) -> None:
        """Remove what a kill left half-written, and on a fresh start make way."""
        for folder in [self.folder, *self.folder.glob("[!.]*/"), *saved_steps(self.folder).values()]:
            clear_scratch(folder, of=OWN_NAME)
        for path in list(self.folder.glob("checkpoints/.step-*.tmp")):
            remove(path)
        if not self.resumed:
            set_aside(self.folder)
        for later, path in saved_steps(self.folder).items():
            if later > step:  # it failed its check; keep it for a rescue by hand
                earlier = len(list(path.parent.glob(f"{path.name}.damaged*")))
                path.rename(path.with_suffix(f".damaged-{earlier}" if earlier else ".damaged"))


def resolved(config: TrainerConfig) -> dict[str, dict[str, Any]]:
    """Every setting by section, but for those that follow from others."""
    sections = config.model_dump()
    training = sections["training"]
    if training["epochs"] or training["max_tokens"] or training["tokens_per_param"]:
        del training["max_iters"]
    if training["warmup_ratio"] is not None:
        del training["warmup_iters"]
    if training["eval_tokens"] is not None:
        del training["eval_iters"]
    return sections
