"""What a resume or a fork does about changes since its checkpoint: in the data, the batch and the schedule."""

import math
from collections.abc import Callable
from textwrap import shorten
from typing import Any

from checkpoint import State
from optim import Strategy
from resume import Checkpoint, note_other_code
from settings import Launch, only
from trainer_config import TrainingConfig
from utils import UserError, say

JUMP = 1.25  # a rate that would rise by more than this factor warms up again


def go_on(launch: Launch, checkpoint: Checkpoint, strategy: Strategy, facts: dict, schedule: Callable) -> Callable:
    """Give the optimiser and the scaler their state, and return the schedule from here. `facts` are this launch's."""
    record, state = launch.record, checkpoint.state
    check_data(launch, facts)
    say(f"{'resuming' if launch.resumed else 'forking'} from {checkpoint.folder}")
    note_other_code(checkpoint.run, record)
    checkpoint.load_optimizer(strategy)
    if state.scaler:
        strategy.scaler.load_state_dict(state.scaler)
    if state.val_data != facts["val_data"] and state.val_losses:  # losses on other rows do not compare
        say("the validation data has changed, so the best checkpoint and any plateau are counted from here")
        state.kept.append(state.best_step or state.step)
        state.val_losses, state.stalls = [], 0
        state.evaluations = [step for step in state.evaluations if step != state.step]
    # A step that was once kept stays so, whatever a resume says.
    asked = [step for step in record.get("settings", {}).get("training.keep_steps", []) if step <= state.step]
    record["kept_steps"] = sorted({*record.get("kept_steps", []), *asked, *state.kept})
    state.kept = [*record["kept_steps"]]
    cfg = strategy.cfg
    if cfg.min_lr == 0 and (cfg.lr_decay_iters or math.inf) < cfg.max_iters:
        say(f"note: the learning rate is 0 from step {cfg.lr_decay_iters:,} on; raise lr_decay_iters or min_lr")
    if not state.step:
        return schedule
    return warmed_up(by_tokens(schedule, launch.config.training, state), cfg, checkpoint)


def check_data(launch: Launch, facts: dict) -> None:
    """Files may move, and keys may ask for them to be read otherwise. That they differ must be accepted."""
    record, config = launch.record, launch.config
    old, new = record.get("files") or {}, facts["files"] or {}
    before, now = set(old.values()), set(new.values())
    differences = [f"{name} is {'changed' if name in new else 'missing'}" for name in old if old[name] not in now]
    differences += [f"{name} is new" for name in new if name not in old and new[name] not in before]
    if not (old and new and differences):
        if record.get("data", facts["data"]) == facts["data"]:
            return
        stored = record.get("settings", facts["settings"])
        keys = [key for key in stored if key.startswith("data.") and key != "data.train"]
        if any(stored[key] != facts["settings"].get(key, {}) for key in keys):
            return say("the rows are not those that this run has had so far, so the resume is not exact")
        differences = [*new] or config.train or ["Python's documentation"]
    listed = shorten(", ".join(differences), 600)
    if not (config.accept_new_data or only(record["recipe_values"], "accept_new_data").accept_new_data):
        raise UserError(
            f"the training data is not what this run has used: {listed}; put it back, or pass accept_new_data=true, "
            "with data.val if held-out text must be unseen"
        )
    say(f"going on with other training data: {listed}")


def by_tokens(schedule: Callable, asked: TrainingConfig, state: State) -> Callable:
    """Under a budget of tokens or epochs, a schedule counts in steps of the size that the run began with."""
    first_step, rows = state.step, state.rows + state.earlier_rows
    step_rows = state.schedule.setdefault("step_rows", rows / first_step)
    if asked.lr_decay_iters or not (asked.max_tokens or asked.tokens_per_param or asked.epochs):
        return schedule

    def counted(step: int) -> int:
        return round((rows + (step - first_step) * asked.rows_per_step) / step_rows)

    def rate(cfg: Any, step: int, *rest: Any) -> float:
        end, warmup = counted(cfg.max_iters), cfg.warmup_iters
        if asked.warmup_iters is None:  # it is a share of the run
            warmup = round(warmup * end / cfg.max_iters)
        planned = cfg.model_copy(update={"max_iters": end, "lr_decay_iters": end, "warmup_iters": warmup})
        return schedule(planned, counted(step), *rest)

    return rate


def warmed_up(schedule: Callable, cfg: TrainingConfig, checkpoint: Checkpoint) -> Callable:
    """A rate that would jump up, as when a finished run is extended, climbs from where it was instead."""
    state = checkpoint.state

    def rate(cfg: TrainingConfig, step: int, *rest: Any) -> float:
        lr = schedule(cfg, step, *rest)
        start, steps, first = state.schedule.get("warmup", (0, 0, 0))
        if step >= start + steps:
            return lr
        first /= cfg.lr_multiplier
        return min(lr, first + (lr - first) * (step - start + 1) / (steps + 1))

    groups = [group for group in checkpoint.manifest["optimizer"]["param_groups"] if {"lr", "lr_scale"} <= group.keys()]
    before = state.metrics.get("lr", groups[0]["lr"] / groups[0]["lr_scale"] if groups else math.inf)
    seconds = state.seconds * (state.step - 1) / state.step
    now = cfg.lr_multiplier * rate(cfg, state.step - 1, state.val_losses, seconds)
    if now > JUMP * before and (steps := min(2000, (cfg.max_iters - state.step) // 10)) > 0:
        state.schedule["warmup"] = (state.step, steps, before)
        say(f"the learning rate warms up again for {steps:,} steps, from {before:.3g}")
    return rate
