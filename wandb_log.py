"""Logging to Weights & Biases: online if that works, and else offline."""

import os
from dataclasses import dataclass
from typing import Any

from settings import Launch
from utils import require, say


@dataclass
class Wandb:
    """A listener of the log. It keeps one run id across resumes."""

    launch: Launch

    def __call__(self, event: str, row: dict) -> None:
        if event == "start":
            self.run = start_wandb(self.launch)
        elif event == "row":
            self.run.log(row)
        else:
            self.run.finish()


def start_wandb(launch: Launch) -> Any:
    wandb, folder, config = require("wandb"), launch.folder, launch.config
    mode = os.getenv("WANDB_MODE")
    options: dict[str, Any] = {
        "project": config.wandb_project,
        "name": config.wandb_run_name or folder.name,
        "dir": folder,
        "id": launch.record["id"],
        "config": config.model_dump(),
    }
    logged_in = wandb.login(prompt=False, verify=False)
    settings = wandb.Settings(init_timeout=30, finish_timeout=30, console="off")
    run = None
    if logged_in and mode not in ("offline", "disabled"):
        try:
            run = wandb.init(**options, resume="allow", settings=settings)
        except Exception as error:  # the client's errors share no base class
            say(f"warning: wandb's server failed, and training goes on without it ({str(error)[:200]})")
    if run is None:
        why = "not online" if logged_in or mode else "not logged in"
        say(f"wandb is {why}: logging offline, for `wandb sync` later")
        run = wandb.init(**options, mode="disabled" if mode == "disabled" else "offline", settings=settings)
    run.define_metric("*", step_metric="iter")  # not wandb's own step, which drops replayed steps
    return run
