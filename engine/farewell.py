"""The last words of a launch: the commands that use the run, and that go on with it."""

import math
import os
import shlex
from pathlib import Path

from engine.checkpoint import State
from trainer_config import TrainerConfig, TrainingConfig
from utils import command, say, world_size


def train_command(ranks: int, on_each_node: int) -> str:
    train = command("train")
    if ranks == 1:
        return train
    nodes = "--standalone" if ranks == on_each_node else f"--nnodes={ranks // on_each_node} RENDEZVOUS_FLAGS"
    script = train.removeprefix("python ") if train.startswith("python ") else f"-m {train}"
    return f"torchrun {nodes} --nproc_per_node={on_each_node} {script}"


def what_ended(cfg: TrainingConfig, state: State) -> str:
    """The key that ended a run which was not interrupted."""
    if state.stalls >= (cfg.early_stopping or math.inf) and state.step < cfg.max_iters:
        say(f"stopped early: no evaluation has beaten that of step {state.best_step}")
        return "early_stopping"
    return "max_iters" if state.step >= cfg.max_iters else "max_minutes"


def say_what_next(folder: Path, config: TrainerConfig, step: int, spent: str | None, reward_head: bool) -> None:
    """`spent` is the key that ended the run, or None if it was interrupted."""
    usual = config.outputs.pretrained_models == "runs"
    where = shlex.quote(f"out_dir={config.training.out_dir if usual else folder.resolve()}")
    more = ""
    if spent == "max_iters":
        more = f" max_iters={2 * step}"
    elif spent == "max_minutes":
        more = f" max_minutes={2 * (config.training.max_minutes or 0):g}"
    elif spent == "early_stopping":
        more = " early_stopping=null"
    say(f"saved step {step} in {folder}")
    if reward_head:
        say(f"score:   {command('evaluate')} {where} score=FILE")
    else:
        say(f"sample:  {command('sample')} {where}")
    train = train_command(world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    say(f"resume:  {train} init_from=resume {where}{more}")
